apiVersion: apps/v1
kind: Deployment
metadata:
  name: bicrcl
spec:
  selector:
    matchLabels:
      app: bicrcl
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app: bicrcl
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      containers:
        - name: triton
          image: bicrcl-triton:0.1.0  # built from ../Dockerfile; put your registry in front
          args: [bicrcl-serve, /bundle, --triton, /opt/tritonserver, --host, 0.0.0.0, --decoders, "8"]
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: "12", memory: 16Gi, nvidia.com/gpu: "1"}
            limits: {memory: 16Gi, nvidia.com/gpu: "1"}
          # The model's own route: the server's says yes even with no model to answer from.
          startupProbe:
            httpGet: {path: /v2/models/bicrcl/ready, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /v2/models/bicrcl/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # keep answering until the Service has stopped sending requests here
              exec:
                command: [sleep, "10"]
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: bundle, mountPath: /bundle, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: bundle
          persistentVolumeClaim: {claimName: bicrcl-bundle, readOnly: true}
        - name: shared-memory  # the Python steps pass images through it; the default is 64 MB
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
        - name: scratch
          emptyDir: {}
