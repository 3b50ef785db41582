#!/usr/bin/env bash
# Helm, kubectl, an API server and etcd, for test_kubernetes.py.
source "$(dirname "$0")/common.bash"

[[ -x $TOOLS/kubernetes/bin/etcd && -x $TOOLS/kubernetes/bin/kube-apiserver ]] ||
  micromamba create --quiet --yes --prefix "$TOOLS/kubernetes" --channel conda-forge \
    kubernetes-helm kubernetes-client kubernetes-server etcd
