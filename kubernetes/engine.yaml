# vLLM under the launcher, sending to gateway.yaml. Set the image, which docs/kubernetes.md builds, and the model.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: chat}
  template:
    metadata:
      labels: {app.kubernetes.io/name: chat}
    spec:
      enableServiceLinks: false  # a Service named vllm would set VLLM_PORT
      containers:
        - name: engine
          image: registry.example.com/vllm-otel:v0.36.0
          # `command` replaces the image's ENTRYPOINT, so the launcher is named here.
          command: [opentelemetry-instrument, vllm, serve]
          args: [Qwen/Qwen3-0.6B, --port=8000]
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: OTEL_SERVICE_NAME, value: chat}
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: service.instance.id=$(NAMESPACE).$(POD),k8s.namespace.name=$(NAMESPACE),k8s.pod.name=$(POD)
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://otel-gateway:4318"}
            - {name: OTEL_LLM_INFERENCE_BLACKBOX_DIR, value: /blackbox}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "5", memory: 16Gi}  # one of the cores is for the reporter
            limits: {memory: 16Gi, nvidia.com/gpu: "1"}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6  # a minute, so that a stall is reported, after 30 s, before the container is killed
          volumeMounts:
            - {name: blackbox, mountPath: /blackbox}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: blackbox, emptyDir: {}}  # journals and history, which outlive an out-of-memory kill
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: chat
spec:
  selector: {app.kubernetes.io/name: chat}
  ports:
    - {name: http, port: 8000, targetPort: http}
