# All that Raykorn may do. The tests run under exactly this.
apiVersion: v1
kind: Namespace
metadata:
  name: yunikorn
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: raykorn
  namespace: yunikorn
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: raykorn
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch, get]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch, get]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csidrivers, csinodes, csistoragecapacities]
    verbs: [list, watch]
  # patch reserves a volume for a claim, or names a claim's node to its provisioner.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch, patch]
  # get settles a bind; create makes placeholders; delete removes them, and victims.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, get, create, delete]
  - apiGroups: [""]
    resources: [pods/binding]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  # The admission webhook registers itself, under the Lease's name.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [raykorn-yunikorn]
    verbs: [create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: raykorn
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: raykorn}
subjects: [{kind: ServiceAccount, name: raykorn, namespace: yunikorn}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: raykorn
  namespace: yunikorn
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [yunikorn-defaults, yunikorn-configs]
    verbs: [list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  # The Lease is named raykorn-<scheduler_name>.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [raykorn-yunikorn]
    verbs: [get, update]
  # A Secret of the same name holds the webhook's certificate authority.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [raykorn-yunikorn]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: raykorn
  namespace: yunikorn
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: raykorn}
subjects: [{kind: ServiceAccount, name: raykorn, namespace: yunikorn}]
