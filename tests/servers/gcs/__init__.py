"""A small, strict Google Cloud Storage server: `python -m tests.servers.gcs --port N`.

It has the parts of the JSON and XML APIs that move objects, including the XML multipart
uploads that emulators lack. It has no authentication, versioning or rate limits, and
remembers nothing across restarts.
"""
