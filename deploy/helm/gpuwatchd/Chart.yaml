apiVersion: v2
name: gpuwatchd
description: Runs verified transformer kernels on each GPU and says whose problem each failure is
type: application
version: 0.1.0
kubeVersion: ">=1.23.0-0"
