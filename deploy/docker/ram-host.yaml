# MODELS=/srv/models MODEL=model.gguf KEY_FILE=/etc/expertd.key docker compose -f deploy/docker/ram-host.yaml up
name: expertd
services:
  expertd:
    extends: {file: services.yaml, service: expertd}
    command: [-m, "/models/${MODEL:?a file in MODELS}", --listen, "tcp://*:7000", --key-file, /run/secrets/key]
    volumes: ["${MODELS:?the folder that holds the model}:/models:ro"]
    secrets: [key]
    # Every miss crosses this link, so it is spared the bridge.
    network_mode: host

secrets:
  key: {file: "${KEY_FILE:?a key that user 10001 can read}"}

volumes:
  socket:
  state:
