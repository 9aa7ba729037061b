"""Certificates for one test run."""

from pathlib import Path

import trustme


def write_certificates(folder, *names):
    """A new authority, and a certificate from it for servers and clients, as three settings."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    authority = trustme.CA()
    issued = authority.issue_cert(*names)
    files = {"tls_ca": "ca.crt", "tls_cert": "tls.crt", "tls_key": "tls.key"}
    blobs = (authority.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem)
    for name, blob in zip(files.values(), blobs, strict=True):
        blob.write_to_path(folder / name)
    return {setting: folder / name for setting, name in files.items()}
