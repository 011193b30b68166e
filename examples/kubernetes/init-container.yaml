# Checks a pod's GPUs and NICs before its job starts. If the check fails, the job's container never runs.
#
#   kubectl apply -f init-container.yaml
#   kubectl logs job/train -c hva
#
# Build the image on the job's own (see the Containerfile). Both containers get the same devices, variables and mounts,
# so hva sees what the job will. Change the image, the job's command, the resources and --expect.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  # A new pod might get the same node. Read the log and cordon the node first.
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      initContainers:
        - name: hva
          image: &image your-image-with-hva
          command: [hva, --level, quick, --expect, gpus=8, --quiet, --report, /dev/null]
          # `kubectl describe pod` then shows the faulty part.
          terminationMessagePolicy: FallbackToLogsOnError
          env: &env
            - {name: NCCL_DEBUG, value: WARN}
          resources: &resources
            limits:
              nvidia.com/gpu: 8 # or amd.com/gpu; add your RDMA device plugin's resource too
          securityContext: &security
            capabilities:
              add: [IPC_LOCK]
          volumeMounts: &mounts
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: train
          image: *image
          command: [python3, train.py]
          env: *env
          resources: *resources
          securityContext: *security
          volumeMounts: *mounts
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
