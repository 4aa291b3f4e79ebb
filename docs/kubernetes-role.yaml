# What `kubectl pktrace` needs, for one user. Change the user's name, and apply it as an administrator.
# Whoever may create pods in this namespace is root on every node.
apiVersion: v1
kind: Namespace
metadata:
  name: pktrace
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: pktrace, namespace: pktrace}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [get, create, patch, delete]}
  - {apiGroups: [""], resources: [pods, events], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: pktrace, namespace: pktrace}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: pktrace}
subjects: [{kind: User, name: user}]
---
# To find a pod's node, and to name addresses.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: pktrace}
rules:
  - {apiGroups: [""], resources: [pods, services, nodes], verbs: [get, list]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: pktrace}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: pktrace}
subjects: [{kind: User, name: user}]
