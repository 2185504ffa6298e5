# Two replicas and PostgreSQL behind nginx. See docs/deployment.md.

name: trimtab

x-service: &service
  restart: unless-stopped
  logging:
    driver: local  # unlike the default driver, it rotates the logs

x-replica: &replica
  <<: *service
  build:
    context: ..
    args:
      EXTRAS: ${EXTRAS:-}
  # Every variable in config/.env reaches the replicas.
  env_file:
    - path: .env
      required: false
  environment:
    - TRIMTAB_DATABASE=postgresql://trimtab@postgres/trimtab
    - PGPASSWORD=${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    # These are also taken from your shell. Compose has no wildcard for that.
    - TRIMTAB_ALLOWED_MODELS
    - TRIMTAB_ALLOW_REMOTE
    - TRIMTAB_BUDGET
    - TRIMTAB_CACHE_MB
    - TRIMTAB_CACHE_TTL
    - TRIMTAB_CACHING
    - TRIMTAB_COMPRESSION
    - TRIMTAB_EMBEDDER
    - TRIMTAB_HELPER
    - TRIMTAB_LEND
    - TRIMTAB_LOG_FORMAT
    - TRIMTAB_MAX_STORE_GB
    - TRIMTAB_MEMORY
    - TRIMTAB_MITIGATION
    - TRIMTAB_MODE
    - TRIMTAB_OTLP_ENDPOINT
    - TRIMTAB_PIN
    - TRIMTAB_PRESET
    - TRIMTAB_PRICE_LIST
    - TRIMTAB_PROTECT
    - TRIMTAB_RATE_LIMIT
    - TRIMTAB_RECALL
    - TRIMTAB_RETENTION_DAYS
    - TRIMTAB_SHARING
    - TRIMTAB_SPENDING_CAP
    - TRIMTAB_STRATEGY
    - TRIMTAB_SUBSCRIPTION_SUMMARIES
    - TRIMTAB_SUMMARISER
    - TRIMTAB_SUMMARISER_THINKING
    - TRIMTAB_THRESHOLD
    - TRIMTAB_TOOL_DEFERRAL
    - TRIMTAB_UPSTREAM
    - TRIMTAB_WINDOW
    - TRIMTAB_KEY_ANTHROPIC
    - TRIMTAB_KEY_DEEPSEEK
    - TRIMTAB_KEY_GEMINI
    - TRIMTAB_KEY_GROQ
    - TRIMTAB_KEY_LLAMACPP
    - TRIMTAB_KEY_LMSTUDIO
    - TRIMTAB_KEY_MISTRAL
    - TRIMTAB_KEY_OLLAMA
    - TRIMTAB_KEY_OPENAI
    - TRIMTAB_KEY_OPENROUTER
    - TRIMTAB_KEY_VLLM
  volumes:
    - ${SETTINGS_VOLUME:-settings}:/data/.config/trimtab
    - ${BACKUP_VOLUME:-backups}:/data/backups
    - models:/data/.cache
  working_dir: /data/backups
  depends_on:
    postgres:
      condition: service_healthy
  init: true
  stop_grace_period: 11m

services:
  one: *replica
  two: *replica

  postgres:
    <<: *service
    image: postgres:18
    environment:
      POSTGRES_USER: trimtab
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes:
      - store:/var/lib/postgresql
    healthcheck:
      test: pg_isready --host 127.0.0.1 --username trimtab
      interval: 2s
      retries: 30

  balancer:
    <<: *service
    image: nginx:1.30
    volumes:
      - ./nginx.conf:/etc/nginx/nginx.conf:ro
    ports:
      - 127.0.0.1:8787:8787  # compose.tls.yaml adds a port for the network
    depends_on: [one, two]

volumes:
  store:
  settings:
  backups:
  models:
