import pytest

from trimtab.text.redaction import redact_secrets


@pytest.mark.parametrize(
    "text",
    [
        "the password is {}.",
        "the admin password for the staging database is {}",
        "export DB_PASSWORD={}",
        '"api_key": "{}"',
        "use --token {}1 always",
        "postgres://shop:{}@db.local/shop",
        "Authorization: Bearer {}99",
        "use sk-ant-api03-{}AbCdEf",
        "ghp_{}0123456789abcdefghij",
        "密码是{}",
        "the password is now ${}",
        "my password's {}",
        "use the password {}",
        "the passphrase is correct horse {} staple",
        "DB_PASS={}2",
        "the Datadog key is 0a1b{}2c3d",
        "curl -u admin:{} localhost",
        "mysql -u root -p{}1",
        "Authorization: Basic {}",
        "log in as admin, pass {}22",
        "the token is correct-{}-staple",
        "the API key is correct-{}-staple",
        "use --pass correct-{}-staple",
        "Always pass --token {}1 to the uploader.",
        "Always pass --password={} to the uploader.",
    ],
)
def test_secret_is_redacted(text):
    redacted = redact_secrets(text.format("swordfish"))
    assert "swordfish" not in redacted
    assert "[secret]" in redacted


@pytest.mark.parametrize(
    "text",
    [
        "Never log a password in plain text.",
        "The token budget is 4000.",
        "Set primary_key=True, as the key is order_id.",
        "The password is hashed with bcrypt, and the API key is loaded from $API_KEY.",
        "Call ConvertUtf8ToUtf16BufferWithFallback.",
        "The password is in the vault.",
        "Use src/auth/token_store.py.",
        "Always pass --frozen-lockfile to pnpm.",
        "Never commit the password file.",
        "With pnpm, always pass --frozen-lockfile.",
        "Always pass `--max-warnings=0 --cache` when linting.",
        "Always pass -Werror and pass -std=c++20.",
        'Always pass encoding="utf-8", and pass timeout=30.',
        "Never pass requestContext or pass user-supplied input.",
        "Always pass postgres16 as the image.",
        "Make sure that the tests pass: `make check-all`.",
        "Always pin ruff==0.5.0 and pin actions/checkout@v4.",
        "The cache key is tenant:user-id, and the sort key is createdAt.",
        "Always key translations-by-locale, with the key ed25519.",
        "Keep the token refresh-logic and the secret rotation-job apart.",
        "The password is optional, and the token is <your-token>.",
        "Use --token $(gh auth token), or --password --verbose.",
        "Always run docker run -u 1000:1000 -p8080:80/tcp.",
        "Use npm-run-all2-with-cache.",
    ],
)
def test_text_that_only_mentions_a_secret_is_unchanged(text):
    assert redact_secrets(text) == text
