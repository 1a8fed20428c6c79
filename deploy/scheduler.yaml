apiVersion: v1
kind: ConfigMap
metadata:
  name: raykorn
  namespace: yunikorn
data:
  # The API stays on loopback: reach it with kubectl exec or kubectl port-forward.
  ray-config.yaml: |
    backend: kubernetes
    api: {port: 9080}
    kubernetes:
      admission: {service: raykorn-admission}
---
# Not system-cluster-critical, which some clusters allow only in kube-system.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: raykorn
value: 1000000000
---
apiVersion: v1
kind: Service
metadata:
  name: raykorn-admission
  namespace: yunikorn
spec:
  selector: {app: raykorn}
  ports: [{port: 9089}]
---
# The scheduler fills these two in. They are here so that deleting this file's objects removes them.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: raykorn-yunikorn
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: raykorn-yunikorn
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: raykorn
  namespace: yunikorn
  labels: {app: raykorn}  # the admission webhook never sees what has this label, in this namespace
spec:
  replicas: 1  # a second stands by for the Lease
  selector:
    matchLabels: {app: raykorn}
  template:
    metadata:
      labels: {app: raykorn}
    spec:
      serviceAccountName: raykorn
      priorityClassName: raykorn
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: raykorn:0.2.0  # built from deploy/Dockerfile; name your registry here
          args: [up, --foreground, --config, /etc/raykorn/ray-config.yaml]
          env:
            - {name: RAYKORN_STATE_DIR, value: /tmp/state}
            - {name: HOME, value: /tmp}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          readinessProbe:
            exec: {command: [raykorn, status]}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/raykorn}
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: config, configMap: {name: raykorn}}
        - {name: scratch, emptyDir: {}}  # recovery needs only the API server
        - {name: shared-memory, emptyDir: {medium: Memory}}
