# image = "@data-science": the usual packages for tables, statistics and plots, with git and curl.
FROM python:3.13-slim

RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl git \
    && rm -rf /var/lib/apt/lists/*

# An image is read-only, so what is not compiled here would be compiled again at every import.
RUN python -m pip install --no-cache-dir \
        ipykernel ipywidgets matplotlib numpy openpyxl pandas pyarrow requests scikit-learn scipy seaborn \
        statsmodels tqdm \
    && python -m compileall -q -x '/(site-packages|test)/' /usr/local/lib/python3.*
