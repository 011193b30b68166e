# Checks four nodes and the fabric between them. Each has a pod that runs a worker, and pod 0 runs `hva fleet` too.
#
#   openssl rand -hex 32 | kubectl create secret generic hva --from-file=secret=/dev/stdin
#   kubectl apply -f indexed-job.yaml
#   kubectl logs -f -l job-name=hva,batch.kubernetes.io/job-completion-index=0 --tail=-1
#
# Change the image (see the Containerfile), the nodes, their two counts and the resources. Give the pods the networks
# and the NCCL_* and FI_* variables that your jobs have. Make a new secret for each run. It needs Kubernetes 1.29.
apiVersion: v1
kind: Service
metadata:
  name: hva
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: hva
---
apiVersion: batch/v1
kind: Job
metadata:
  name: hva
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # The job fails with the gate, and no pod is started again. The others go on when one fails, so a lost node is named.
  backoffLimitPerIndex: 0
  # A worker that hva did not start has no deadline of its own.
  activeDeadlineSeconds: 3600
  template:
    spec:
      subdomain: hva
      restartPolicy: Never
      containers:
        - name: hva
          image: your-image-with-hva
          # The report uses these names. Each must be a node's name, and its kubernetes.io/hostname label too.
          args: &nodes [node1, node2, node3, node4]
          command:
            - sh
            - -fc
            - |
              nodes=$(IFS=,; echo "$*")
              set -- hva --worker --join "$LAUNCHER:$PORT" --secret-file "$SECRET_FILE" --name "$NODE_NAME"
              if [ "$JOB_COMPLETION_INDEX" != 0 ]; then exec "$@"; fi
              "$@" &
              exec hva fleet -hosts "$nodes" --remote-launcher external --port "$PORT" --secret-file "$SECRET_FILE" \
                --set "listen_address=$POD_IP" --set connect_timeout_s=600 $FLAGS
            - sh
          env:
            # With --json the log is the report. To keep it as a file, mount a volume and add --report.
            - {name: FLAGS, value: --expect gpus=8 --report /tmp/report.json}
            - {name: LAUNCHER, value: hva-0.hva}
            - {name: PORT, value: "7471"}
            - {name: SECRET_FILE, value: /etc/hva-secret/secret}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            limits:
              nvidia.com/gpu: 8 # or amd.com/gpu; add your RDMA device plugin's resource too
          securityContext:
            capabilities:
              add: [IPC_LOCK]
          volumeMounts:
            - {name: secret, mountPath: /etc/hva-secret, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: kubernetes.io/hostname, operator: In, values: *nodes}
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  job-name: hva
      volumes:
        - name: secret
          secret:
            secretName: hva
            defaultMode: 0440
        # NCCL needs more than a container's 64 MB.
        - {name: shm, emptyDir: {medium: Memory}}
