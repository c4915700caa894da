# One master for a namespace. Jobs set MESHKIT_MASTER=meshkit, and MESHKIT_TOKEN from the same secret.
# The image needs meshkit[service]. First: kubectl create secret generic meshkit --from-literal=token=...
apiVersion: v1
kind: Service
metadata:
  name: meshkit
spec:
  clusterIP: None
  selector:
    app: meshkit-master
  ports:
    - {name: grpc, port: 29870}
    - {name: http, port: 29871}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: meshkit-master
spec:
  serviceName: meshkit
  # Exactly one: ranks that reach different masters do not find each other. Running jobs outlive a restart.
  replicas: 1
  selector:
    matchLabels:
      app: meshkit-master
  template:
    metadata:
      labels:
        app: meshkit-master
    spec:
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: master
          image: your-image
          command: [meshkit-master]
          args: [--host, 0.0.0.0, --state-dir, /state, --log-format, json, --http-host, 0.0.0.0, --http-port, "29871"]
          env:
            - {name: MESHKIT_REPORT_DIR, value: /state/reports}
            - name: MESHKIT_TOKEN
              valueFrom:
                secretKeyRef: {name: meshkit, key: token}
          readinessProbe:
            grpc: {port: 29870}
            periodSeconds: 2
          livenessProbe:
            grpc: {port: 29870}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          volumeMounts:
            - {name: state, mountPath: /state}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
