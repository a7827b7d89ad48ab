# Pod N holds the Nth of SHARDS equal ranges of the model's layers.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: expertd
spec:
  serviceName: expertd
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: expertd}
  template:
    metadata:
      labels: {app: expertd}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: expertd}
      containers:
        - name: expertd
          image: expertd
          command: [sh, -c]
          args:
            - |
              shard=${HOSTNAME##*-}
              first=$((shard * LAYERS / SHARDS))
              last=$(((shard + 1) * LAYERS / SHARDS - 1))
              exec expertd -m "$MODEL" --layers "$first-$last" --listen shm:/run/expertd/socket \
                --listen 'tcp://*:7000' --key-file /secret/key
          envFrom:
            - configMapRef: {name: model}
          ports:
            - {name: experts, containerPort: 7000}
          # The limit on CPUs sets the number of threads. The memory must hold this pod's experts.
          resources:
            limits: {cpu: "8", memory: 12Gi}
          # It answers while it loads, so a slow disk cannot fail the other two probes.
          readinessProbe:
            exec:
              command: [sh, -c, "expert status --json --experts shm:/run/expertd/socket | grep -q '\"ready\": true'"]
            timeoutSeconds: 5
          startupProbe:
            exec: &answers
              command: [expert, status, --experts, "shm:/run/expertd/socket"]
            timeoutSeconds: 5
            failureThreshold: 30
          livenessProbe:
            exec: *answers
            periodSeconds: 30
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: secret, mountPath: /secret, readOnly: true}
            - {name: socket, mountPath: /run/expertd}
            - {name: state, mountPath: /var/lib/expertd}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: secret
          secret:
            secretName: expertd
            items: [{key: key, path: key}]
        - name: socket
          emptyDir: {}
        - name: state
          emptyDir: {}
---
# Gives each pod a name, already while it loads: a client waits for that.
apiVersion: v1
kind: Service
metadata:
  name: expertd
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: expertd}
  ports:
    - {name: experts, port: 7000}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: expertd
spec:
  podSelector:
    matchLabels: {app: expertd}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: expert}
      ports:
        - {port: 7000}
