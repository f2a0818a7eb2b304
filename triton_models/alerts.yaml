# Prometheus rules. docs/decisions.md describes the metrics. The last group compares a day with the
# fortnight before it: fit its levels to your own traffic.
groups:
  - name: bicrcl-recording
    rules:
      - record: bicrcl:images:1d
        expr: sum by (model) (increase(bicrcl_confidence_count[1d]))
      - record: bicrcl:images:before
        expr: sum by (model) (increase(bicrcl_confidence_count[14d] offset 1d))
      - record: bicrcl:site:pixels
        expr: avg by (model, site) (bicrcl_site_pixels and bicrcl_site_images >= 10)
  - name: bicrcl-sites
    rules:
      - alert: BicrclSiteShifted
        expr: max by (model, site) (bicrcl_site_shift_alarm) == 1
        for: 15m
        annotations:
          summary: "The images of site '{{ $labels.site }}' are unlike those that {{ $labels.model }} learnt"
      - alert: BicrclManyUnfamiliar
        expr: max by (model, site) (bicrcl_site_unfamiliar_alarm) == 1
        for: 15m
        annotations:
          summary: "{{ $labels.model }} finds over 15% of the images of site '{{ $labels.site }}' unfamiliar"
      - alert: BicrclImageSizeJumped  # by a factor of 1.5 in pixels, either way
        expr: >
          abs(ln(bicrcl:site:pixels / quantile_over_time(0.5, bicrcl:site:pixels[7d]))) > 0.4
        for: 15m
        annotations:
          summary: "The images of site '{{ $labels.site }}' have another size than in the past week"
  - name: bicrcl-drift
    rules:
      - alert: BicrclLabelBecameRare
        expr: >
          sum by (model, label) (increase(bicrcl_labels_total[1d])) < 0.5 * (
            sum by (model, label) (increase(bicrcl_labels_total[14d] offset 1d))
            * on (model) group_left () (bicrcl:images:1d / bicrcl:images:before) > 20
          )
        for: 15m
        annotations:
          summary: "{{ $labels.model }} gives {{ $labels.label }} under half as often as it did"
      - alert: BicrclReferralsFell
        expr: >
          sum by (model) (increase(bicrcl_referrals_total[1d])) < 0.5 * (
            sum by (model) (increase(bicrcl_referrals_total[14d] offset 1d))
            * bicrcl:images:1d / bicrcl:images:before > 20
          )
        for: 15m
        annotations:
          summary: "{{ $labels.model }} refers under half as often as it did"
      - alert: BicrclConfidenceMoved
        expr: >
          abs(
            sum by (model) (increase(bicrcl_confidence_sum[1d])) / bicrcl:images:1d
            - sum by (model) (increase(bicrcl_confidence_sum[14d] offset 1d)) / bicrcl:images:before
          ) > 0.05 and bicrcl:images:1d > 100
        for: 15m
        annotations:
          summary: "{{ $labels.model }}'s mean confidence has moved; a rise is no good sign either"
