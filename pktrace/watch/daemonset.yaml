apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pktrace-watch
  labels: {app.kubernetes.io/name: pktrace-watch}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: pktrace-watch}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pktrace-watch}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "$port"}
    spec:
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      hostPID: true  # to find the node's namespaces, and the pods that they belong to
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: watch
          image: $image
          args: $arguments
          ports: [{name: metrics, containerPort: $port}]
          resources:
            requests: {cpu: 10m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            # The runtimes' own profiles keep a container from looking at the node's processes.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
            capabilities:
              drop: [ALL]
              add:
                - SYS_ADMIN  # load BPF programs, and enter network namespaces
                - SYS_PTRACE  # see other processes' namespaces
                - SYSLOG  # read the addresses of the kernel's symbols
                - NET_ADMIN  # list firewall rules
                - NET_RAW  # list those of iptables-legacy
                - DAC_READ_SEARCH  # tell which process has a socket
          volumeMounts:
            - {name: cache, mountPath: /run}
      volumes:
        - {name: cache, emptyDir: {medium: Memory}}
