"""The node condition and the taint that the daemon keeps in Kubernetes."""
