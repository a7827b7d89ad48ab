# What the Compose files beside this one extend. It is not run by itself.
services:
  confined:
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      memlock: -1

  expertd:
    extends: confined
    image: expertd
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile, target: expertd}
    volumes: ["socket:/run/expertd", "state:/var/lib/expertd"]

  expert:
    extends: confined
    image: expert:${KIND:-cuda12}
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
      target: expert
      args: {KIND: "${KIND:-cuda12}"}
    environment: [LLAMA_API_KEY]
    ports: ["${PUBLISH:-127.0.0.1:8080}:8080"]
    volumes: ["state:/var/lib/expertd"]
    tmpfs: [/tmp]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
