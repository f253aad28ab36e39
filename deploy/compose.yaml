# hookrelay on PostgreSQL. In this directory:
#   echo "POSTGRES_PASSWORD=$(openssl rand -hex 24)" > .env
#   docker compose up -d
name: hookrelay

services:
  relay:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      HOOKRELAY_DATABASE: postgres://hookrelay:${POSTGRES_PASSWORD:?set it in .env}@postgres/hookrelay
    # For a proxy or tunnel on this machine. With `tls` in the config, publish "443:8080".
    ports:
      - "127.0.0.1:8080:8080"
    volumes:
      # hookrelay.toml, and the files that it references.
      - ./config:/etc/hookrelay:ro
      # The encryption key and the admin token.
      - data:/data
    depends_on:
      postgres:
        condition: service_healthy
    restart: unless-stopped
    # Allows time to commit the results of in-flight attempts.
    stop_grace_period: 60s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: hookrelay
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Uses TCP, because the temporary server that initializes a new volume listens on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=hookrelay]
      interval: 5s
      start_period: 60s
    restart: unless-stopped
    shm_size: 256mb

volumes:
  data:
  postgres:
