from tests.support.s3 import bucket, s3_port  # noqa: F401
