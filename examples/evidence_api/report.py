"""The costly call: lay out a PDF with ReportLab, then sign it with pyHanko."""

from datetime import UTC, datetime, timedelta
from io import BytesIO
from threading import Lock

from asn1crypto import keys as asn1_keys
from asn1crypto import x509 as asn1_x509
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from pyhanko.pdf_utils.incremental_writer import IncrementalPdfFileWriter
from pyhanko.sign.signers import PdfSignatureMetadata, PdfSigner, SimpleSigner
from pyhanko_certvalidator.registry import SimpleCertificateStore
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import Paragraph, SimpleDocTemplate

from .events import Event

FULL_REPORT_EVENTS = 600

_STYLES = getSampleStyleSheet()
_signing = Lock()  # a signer parses its certificate lazily, which is not safe across threads


def signed_report(client: str, events: list[Event]) -> bytes:
    title = f"Evidence for {client}"
    lines = [
        Paragraph(
            f"<b>{event.id}. {event.action}</b> on {event.at:%Y-%m-%d at %H:%M} UTC<br/>"
            f'<font face="Courier" size="8">{event.digest}</font>',
            _STYLES["BodyText"],
        )
        for event in events
    ]
    pdf = BytesIO()
    SimpleDocTemplate(pdf, title=title).build([Paragraph(title, _STYLES["Title"]), *lines])
    signed = BytesIO()
    seal = PdfSignatureMetadata(field_name="Seal")
    with _signing:
        PdfSigner(seal, _SIGNER).sign_pdf(IncrementalPdfFileWriter(pdf), bytes_reserved=4096, output=signed)
    return signed.getvalue()


def _throwaway_signer() -> SimpleSigner:
    """A self-signed key that lives only in this process. A real service would load a certified one."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=Evidence API (demo only)")
    now = datetime.now(UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now,
        not_valid_after=now + timedelta(days=30),
    ).sign(key, SHA256())
    return SimpleSigner(
        asn1_x509.Certificate.load(certificate.public_bytes(Encoding.DER)),
        asn1_keys.PrivateKeyInfo.load(key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption())),
        SimpleCertificateStore(),
    )


_SIGNER = _throwaway_signer()
