# image = "@minimal": Python and ipykernel.
FROM python:3.13-slim

# An image is read-only, so what is not compiled here would be compiled again at every import.
RUN python -m pip install --no-cache-dir ipykernel \
    && python -m compileall -q -x '/(site-packages|test)/' /usr/local/lib/python3.*
