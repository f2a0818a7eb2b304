apiVersion: v1
kind: Service
metadata:
  name: bicrcl
spec:
  type: ClusterIP
  selector:
    app: bicrcl
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
---
# Triton has no authentication, so only labelled namespaces may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bicrcl
spec:
  podSelector:
    matchLabels:
      app: bicrcl
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {bicrcl-access: gateway}
      ports: [{port: http}, {port: grpc}]
    - from:
        - namespaceSelector:
            matchLabels: {bicrcl-access: metrics}
      ports: [{port: metrics}]
