# A job that starts only once `gpuwatchd doctor` has tried its GPUs, with the job's own torch.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      # A failed pod is then replaced, and the new one may land on another node.
      restartPolicy: Never
      initContainers:
        - name: doctor
          # Built from deploy/container, with the job's image as BASE.
          image: registry.example/train-with-gpuwatchd:1
          # Only status 2, a fault of the hardware or the driver, keeps the job from starting.
          command: [sh, -c, 'gpuwatchd doctor "$@"; test $? -ne 2', doctor]
          args: [--sysroot=/, --python=python3]
          terminationMessagePolicy: FallbackToLogsOnError
          # As many as the job, so that the kubelet hands it the same GPUs.
          resources: &gpus
            limits:
              nvidia.com/gpu: 1
      containers:
        - name: train
          image: registry.example/train:1
          resources: *gpus
