# Values for the Zero to JupyterHub chart. See docs/deployment.md.
#
# Each user's pod has two containers from one image. The user's own is unprivileged. The sidecar runs the
# sandboxes, and shares with it only the service's socket and the work volume.

hub:
  config:
    KubeSpawner:
      notebook_dir: /home/jovyan/work
      disable_user_config: true
      gid: 100
      # Seconds for Jupyter to end its kernels, and then for the sidecar to close and forward their logs.
      delete_grace_period: 60
      container_security_context:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 100
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}

# The Hub's culler takes a long cell that prints nothing for idleness, so it must wait longer than a kernel's
# `lifetime` in sandbox.toml. Idle pods stop themselves much sooner: see `cmd`.
cull:
  timeout: 90000

singleuser:
  image:
    name: registry.example.org/jupyter-sandbox # Name your build of the Dockerfile, here and for the sidecar.
    tag: "0.2.0"
  uid: 1000
  fsGid: 100
  cmd:
    - jupyterhub-singleuser
    - --ServerApp.kernel_spec_manager_class=kernel_provisioner.server.lockdown.SandboxedOnly
    # A kernel holds its share of the quota until it is shut down. One that is idle for two hours is shut
    # down, even in an open tab, and a server that has had no kernel or request for half an hour stops.
    - --MappingKernelManager.cull_idle_timeout=7200
    - --MappingKernelManager.cull_connected=True
    - --ServerApp.shutdown_no_activity_timeout=1800
  extraPodConfig:
    terminationGracePeriodSeconds: 60 # As `delete_grace_period`, for a pod whose node is drained.
  extraEnv:
    JUPYTER_SANDBOX_SERVICE: /run/jupyter-sandbox/socket
    PYTHONNOUSERSITE: "1"
  # For the Jupyter server alone. Kernels count against the sidecar.
  memory: {guarantee: 256M, limit: 1G}
  cpu: {guarantee: 0.05, limit: 1}

  storage:
    homeMountPath: /home/jovyan/work # A home folder is never a project, so the volume lies beneath it.
    dynamic:
      volumeNameTemplate: work
    extraVolumes:
      - {name: sandbox-socket, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
      - {name: sandbox-state, emptyDir: {sizeLimit: 30Gi}} # Past this the pod is evicted: see sandbox.toml.
      - {name: sandbox-config, configMap: {name: jupyter-sandbox}}
    extraVolumeMounts:
      - {name: sandbox-socket, mountPath: /run/jupyter-sandbox, readOnly: true}

  initContainers:
    - name: sandbox
      image: registry.example.org/jupyter-sandbox:0.2.0
      restartPolicy: Always # A sidecar: it starts before the user's container, and stops after it.
      # Kubernetes makes each emptyDir writable by everyone.
      command:
        - sh
        - -ec
        - chmod 00755 /run/jupyter-sandbox /var/lib/jupyter-sandbox; exec jupyter-sandbox serve
      startupProbe: # The user's server starts only once a kernel can.
        exec: {command: [test, -S, /run/jupyter-sandbox/socket]}
        periodSeconds: 1
        failureThreshold: 120
      securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
      resources:
        requests: {cpu: 200m, memory: 1Gi}
        limits: {cpu: "2", memory: 5Gi} # Above `max_memory` in sandbox.toml, for the service and its gates.
      volumeMounts:
        - {name: work, mountPath: /home/jovyan/work}
        - {name: sandbox-socket, mountPath: /run/jupyter-sandbox}
        - {name: sandbox-state, mountPath: /var/lib/jupyter-sandbox}
        - {name: sandbox-config, mountPath: /etc/jupyter/sandbox.toml, subPath: sandbox.toml, readOnly: true}
