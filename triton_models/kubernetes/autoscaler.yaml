# The metric comes from prometheus-adapter, with this rule:
#
#   - seriesQuery: 'nv_inference_pending_request_count{namespace!="",pod!=""}'
#     resources: {overrides: {namespace: {resource: namespace}, pod: {resource: pod}}}
#     name: {as: triton_queued_requests}
#     metricsQuery: 'sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m])) by (<<.GroupBy>>)'
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: bicrcl
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: bicrcl}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Pods
      pods:
        metric: {name: triton_queued_requests}
        target: {type: AverageValue, averageValue: "64"}  # one full batch waiting
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
