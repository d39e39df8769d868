# The Collector in front of a fleet. Set the two addresses, and first run:
#   kubectl create configmap otel-gateway --from-file=collector-config
apiVersion: apps/v1
kind: Deployment
metadata:
  name: otel-gateway
spec:
  replicas: 1  # tail sampling needs all of a trace's spans in one place
  selector:
    matchLabels: {app.kubernetes.io/name: otel-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: otel-gateway}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001  # lets that user write the queue, on a claim too
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: collector
          image: otel/opentelemetry-collector-contrib:0.165.0
          args:
            - --config=/etc/otelcol/single-host.yaml
            - --config=/etc/otelcol/fleet.yaml
          env:
            - {name: PROMETHEUS_OTLP_URL, value: "http://prometheus:9090/api/v1/otlp"}
            - {name: JAEGER_OTLP_ADDRESS, value: "jaeger:4317"}
          ports:
            - {name: otlp-grpc, containerPort: 4317}
            - {name: otlp-http, containerPort: 4318}
            - {name: metrics, containerPort: 8888}
            - {name: health, containerPort: 13133}
          resources:
            requests: {cpu: "1", memory: 2560Mi}
            limits: {memory: 2560Mi}  # above fleet.yaml's limit_mib, so that it refuses data before it is killed
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          readinessProbe:
            httpGet: {path: /, port: health}
          livenessProbe:
            httpGet: {path: /, port: health}
            failureThreshold: 6
          volumeMounts:
            - {name: config, mountPath: /etc/otelcol, readOnly: true}
            - {name: queue, mountPath: /var/lib/otelcol}
      volumes:
        - {name: config, configMap: {name: otel-gateway}}
        - {name: queue, emptyDir: {sizeLimit: 2Gi}}  # two queues of 256 MB, and their copies while they are compacted
---
apiVersion: v1
kind: Service
metadata:
  name: otel-gateway
spec:
  selector: {app.kubernetes.io/name: otel-gateway}
  ports:
    - {name: otlp-grpc, port: 4317, targetPort: otlp-grpc, appProtocol: grpc}
    - {name: otlp-http, port: 4318, targetPort: otlp-http}
