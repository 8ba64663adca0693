# A Linux machine for one project's sandboxed kernels on a Mac. `jupyter sandbox setup`, run in the project,
# prints these steps with your paths:
#
#     limactl create --tty=false --name NAME --param project=/path/to/project jupyter-sandbox.yaml
#     limactl start NAME
#     limactl copy WHEEL NAME:/tmp/
#     limactl shell --workdir / NAME install-gateway /tmp/WHEEL
#
# From then on the machine serves a locked-down Kernel Gateway at 127.0.0.1:9888 whenever it runs. Its token is
# in the machine, in ~/.jupyter/sandbox-gateway-token.

# Earlier releases have no --param, and cannot mount a path with a space in it.
minimumLimaVersion: 2.2.0

# Only the image, because Lima's whole templates also share the home folder. Unlike Ubuntu, Debian lets an
# ordinary user make user namespaces.
base:
  - template:_images/debian-13

param:
  project: ""

mounts:
  # For a project that is not an absolute path, or is or holds the home folder, this gives a sentence in place of
  # a path. Lima refuses that, and shows it.
  - location: >-
      {{- $project := .Param.project -}}
      {{- $home := printf "%s/" .Home -}}
      {{- $holdsHome := and (le (len $project) (len $home)) (eq (slice $home 0 (len $project)) $project) -}}
      {{- if or $holdsHome (ne (printf "%.1s" $project) "/") -}}
      Give --param project=FOLDER, an absolute path that is not your home folder and does not hold it
      {{- else -}}
      {{ $project }}
      {{- end -}}
    writable: true

portForwards:
  - guestIP: 127.0.0.1
    guestPort: 9888
    hostIP: 127.0.0.1
    hostPort: 9888
    proto: tcp
  # Lima would forward every other port that listens in the machine.
  - guestIP: 0.0.0.0
    guestIPMustBeZero: false
    proto: any
    ignore: true

containerd:
  system: false
  user: false

ssh:
  forwardAgent: false

provision:
  # The path is kept as data, so that no script has to quote it.
  - mode: data
    path: /etc/jupyter-sandbox-project
    content: "{{.Param.project}}"

  - mode: data
    path: /usr/local/bin/run-gateway
    permissions: "755"
    content: |
      #!/bin/sh
      set -eu
      project=$(cat /etc/jupyter-sandbox-project)
      # If the mount has failed, its folder is on the machine's own disk, where the Mac would never see the work.
      if ! mountpoint -q -- "$project"; then
          printf '%s\n' "$project is not shared with this machine, so the gateway does not start." >&2
          exit 1
      fi
      exec sh "$HOME/.sandbox-gateway/share/jupyter-sandbox/start-gateway" "$project"

  - mode: data
    path: /usr/local/bin/install-gateway
    permissions: "755"
    content: |
      #!/bin/sh
      # Installs or upgrades jupyter-sandbox from a wheel, and starts the gateway.
      set -eu
      if [ $# -ne 1 ] || [ ! -f "$1" ]; then
          echo "Give the path of jupyter-sandbox's wheel in this machine. Bring it with limactl copy." >&2
          exit 1
      fi
      wheel=$(realpath -- "$1")
      bin=$HOME/.sandbox-gateway/bin
      cd "$HOME"
      python3 -I -m venv "$HOME/.sandbox-gateway"
      "$bin/pip" install "$wheel" jupyter-kernel-gateway
      "$bin/pip" install --force-reinstall --no-deps "$wheel"  # pip keeps another build of the same version.
      "$bin/jupyter-sandbox" setup --no-microvm
      systemctl --user daemon-reload
      systemctl --user enable jupyter-sandbox-gateway
      systemctl --user restart jupyter-sandbox-gateway
      wait-for-gateway

  - mode: data
    path: /usr/local/bin/wait-for-gateway
    permissions: "755"
    content: |
      #!/bin/bash
      [ -e "$HOME/.config/systemd/user/default.target.wants/jupyter-sandbox-gateway.service" ] || exit 0
      for _ in $(seq 60); do
          if (: </dev/tcp/127.0.0.1/9888) 2>/dev/null; then
              exit 0
          fi
          sleep 1
      done
      echo "The gateway has not started. Its log:" >&2
      journalctl --user --unit jupyter-sandbox-gateway --lines 20 --no-pager >&2
      exit 1

  # It is a unit of the user's, because the user's systemd gives the sandboxes their cgroups.
  - mode: data
    path: /etc/systemd/user/jupyter-sandbox-gateway.service
    content: |
      [Unit]
      Description=Kernel Gateway with sandboxed kernels

      [Service]
      ExecStart=/usr/local/bin/run-gateway
      Restart=on-failure
      RestartSec=5

      [Install]
      WantedBy=default.target

  - mode: system
    script: |
      #!/bin/sh
      set -eu
      if ! python3 -I -c 'import ensurepip' 2>/dev/null || ! command -v git >/dev/null; then
          export DEBIAN_FRONTEND=noninteractive
          apt-get update
          apt-get install -y git python3-venv
      fi

probes:
  - mode: readiness
    description: the gateway, if it is installed
    script: |
      #!/bin/sh
      exec /usr/local/bin/wait-for-gateway
    hint: Run `journalctl --user --unit jupyter-sandbox-gateway` in the machine.
