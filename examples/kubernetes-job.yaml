# An indexed job of four pods. Pod 0 starts the master, and the headless service gives that pod a name.
# The image needs meshkit and the script. First: kubectl create secret generic meshkit --from-literal=token=...
apiVersion: v1
kind: Service
metadata:
  name: statistics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: statistics
---
apiVersion: batch/v1
kind: Job
metadata:
  name: statistics
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 0
  template:
    spec:
      subdomain: statistics
      restartPolicy: Never
      containers:
        - name: rank
          image: your-image
          command: [python, examples/shard_statistics.py]
          env:
            - {name: WORLD_SIZE, value: "4"}
            - {name: MASTER_ADDR, value: statistics-0.statistics}
            - {name: MASTER_PORT, value: "29500"}
            - name: MESHKIT_TOKEN
              valueFrom:
                secretKeyRef: {name: meshkit, key: token}
