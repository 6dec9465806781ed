# netlathe for a team. See docs/deployment.md.
name: netlathe

x-netlathe: &netlathe
  build: .
  image: netlathe
  pull_policy: build
  init: true
  restart: unless-stopped
  env_file:
    - path: .env
      required: false
  environment:
    NETLATHE_DATABASE_URL: postgresql://netlathe:${POSTGRES_PASSWORD:?set it in .env}@${BACKEND_HOST:-postgres}:5432/netlathe
    NETLATHE_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@${BACKEND_HOST:-redis}:6379/0
    NETLATHE_STORAGE_URL: ${NETLATHE_STORAGE_URL:-/var/lib/netlathe/storage}
    NETLATHE_API_KEY: ${NETLATHE_API_KEY:?set it in .env}
    NETLATHE_HOME: /var/lib/netlathe/home
  volumes:
    - files:/var/lib/netlathe
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

x-worker: &worker
  <<: *netlathe
  command: [netlathe, worker, --alive-file, /tmp/worker-alive]
  # Longer than NETLATHE_STOP_SECONDS, in which a step checkpoints and is requeued.
  stop_grace_period: 60s
  healthcheck:
    test: [CMD-SHELL, "find /tmp/worker-alive -mmin -1 | grep -q ."]
    start_period: 30s

services:
  postgres:
    image: postgres:17
    user: postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: netlathe
      POSTGRES_DB: netlathe
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    ports:
      - ${BACKEND_ADDRESS:-127.0.0.1}:5432:5432
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, netlathe]
      interval: 5s
      start_period: 60s

  # It holds nothing that SQL does not, so it has no volume and saves nothing.
  redis:
    image: redis:7
    user: redis
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    ports:
      - ${BACKEND_ADDRESS:-127.0.0.1}:6379:6379
    healthcheck:
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q PONG"]
      interval: 5s

  migrate:
    <<: *netlathe
    command: [netlathe, migrate]
    restart: "no"
    depends_on:
      postgres:
        condition: service_healthy

  api:
    <<: *netlathe
    command: [netlathe, serve, --host, 0.0.0.0, --port, "8000"]
    ports:
      - ${API_ADDRESS:-127.0.0.1}:8000:8000
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/readyz')"]
      start_period: 30s

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  database:
  files:
