"""Keys and certificates, made with OpenSSL."""

from pathlib import Path

from .install import run

NEW = ["req", "-x509", "-days", "2", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]


class Authority:
    def __init__(self, directory: Path) -> None:
        directory.mkdir()
        self.certificate, self.key = directory / "authority.pem", directory / "authority.key"
        run("openssl", *NEW, "-subj", "/CN=authority", "-out", self.certificate, "-keyout", self.key)

    def issue(self, name: str) -> Path:
        """One file with the key and the certificate of `CN=name,O=Example` on loopback."""
        both, key = self.key.with_name(f"{name}.pem"), self.key.with_name(f"{name}.key")
        signer = ["-CA", str(self.certificate), "-CAkey", str(self.key)]
        extensions = ["-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=IP:127.0.0.1"]
        run("openssl", *NEW, *signer, *extensions, "-subj", f"/O=Example/CN={name}", "-out", both, "-keyout", key)
        both.write_text(key.read_text() + both.read_text())
        return both
