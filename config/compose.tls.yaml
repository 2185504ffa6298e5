# Adds HTTPS on port 443 of every interface to compose.yaml. See docs/deployment.md.

services:
  balancer:
    volumes:
      - ./nginx.tls.conf:/etc/nginx/tls/listener.conf:ro
      - ${TLS_CERTIFICATE:?set TLS_CERTIFICATE to the path of the certificate chain}:/etc/nginx/tls/certificate.pem:ro
      - ${TLS_KEY:?set TLS_KEY to the path of the private key}:/etc/nginx/tls/key.pem:ro
    ports:
      - 443:8443
