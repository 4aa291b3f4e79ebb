"""`--kube`: a trace on the nodes of a Kubernetes cluster, through the user's own kubectl."""
