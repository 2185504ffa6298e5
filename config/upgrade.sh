#!/bin/sh
# Builds the image, and replaces the replicas of compose.yaml one at a time. See docs/deployment.md.
# If a step fails, the script stops and the other replica keeps serving. It is safe to run again.
set -eu
export COMPOSE_FILE="${COMPOSE_FILE:-$(dirname "$0")/compose.yaml}"

BALANCER_DELAY_SECONDS=6  # longer than nginx takes to find a replica's new address

start_replica() {
    docker compose up --detach --no-deps --wait --wait-timeout 900 "$@"
}

docker compose build --pull one two
start_replica --no-recreate two  # it has to be healthy before the other stops
start_replica --force-recreate one
sleep "$BALANCER_DELAY_SECONDS"
start_replica --force-recreate two
