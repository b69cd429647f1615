"""Dependencies that no import shows. Each applies only where it is installed."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from packaging.requirements import Requirement

from bundler.scan.graph import UseSite

_EXCEL = "openpyxl xlrd python-calamine odfpy pyxlsb"
_EXCEL_OUT = "openpyxl xlsxwriter"
_ARROW = "pyarrow fastparquet"
_POSTGRES = "psycopg2 psycopg2-binary psycopg psycopg-binary"
_REMOTE_FILES = {"s3://": "s3fs", "gs://": "gcsfs", "abfs://": "adlfs", "hf://": "huggingface-hub"}

# For each library: what in the code makes it load which others.
HIDDEN: dict[str, dict[str, str]] = {
    "pandas": {
        "read_excel": _EXCEL,
        "ExcelFile": _EXCEL,
        "to_excel": _EXCEL_OUT,
        "ExcelWriter": _EXCEL_OUT,
        "read_parquet": _ARROW,
        "to_parquet": _ARROW,
        "read_feather": "pyarrow",
        "to_feather": "pyarrow",
        "read_orc": "pyarrow",
        "engine=pyarrow": "pyarrow",
        "read_hdf": "tables",
        "to_hdf": "tables",
        "read_html": "lxml beautifulsoup4 html5lib",
        "read_xml": "lxml",
        "read_sql": "sqlalchemy",
        "to_sql": "sqlalchemy",
        "to_markdown": "tabulate",
        "to_latex": "jinja2",
        "style": "jinja2",
        "method=spearman": "scipy",
        "method=kendall": "scipy",
        "interpolate": "scipy",
        "to_xarray": "xarray",
        "plot": "matplotlib",
        **_REMOTE_FILES,
    },
    "polars": {
        "read_excel": "fastexcel openpyxl",
        "to_pandas": "pandas pyarrow",
        "to_numpy": "numpy",
    },
    "xarray": {
        "open_dataset": "netcdf4 h5netcdf scipy",
        "open_mfdataset": "netcdf4 h5netcdf scipy dask",
        "to_netcdf": "netcdf4 h5netcdf scipy",
        "open_zarr": "zarr",
        "to_zarr": "zarr",
        "plot": "matplotlib",
    },
    "fsspec": _REMOTE_FILES,
    "sqlalchemy": {
        "postgresql://": _POSTGRES,
        "postgresql+psycopg2://": "psycopg2 psycopg2-binary",
        "postgresql+psycopg://": "psycopg psycopg-binary",
        "postgresql+asyncpg://": "asyncpg greenlet",
        "postgresql+pg8000://": "pg8000",
        "mysql://": "mysqlclient",
        "mysql+pymysql://": "pymysql",
        "mssql+pyodbc://": "pyodbc",
        "sqlite+aiosqlite://": "aiosqlite greenlet",
        "duckdb://": "duckdb-engine",
    },
    "beautifulsoup4": {"BeautifulSoup": "lxml html5lib"},
    "ray": {
        f"import ray.{part}": f"ray[{part}]" for part in ("tune", "train", "data", "serve", "rllib")
    },
    "torch": {"import torch": "numpy", "import torch.utils.tensorboard": "tensorboard"},
    "mpi4py": {"import mpi4py": "mpich openmpi impi-rt"},
    "jax": {"import jax": "jaxlib"},
    "keras": {"import keras": "tensorflow torch jax"},
    "transformers": {"import transformers": "torch accelerate sentencepiece protobuf"},
    "scikit-learn": {"import sklearn.datasets.fetch_openml": "pandas"},
}


def hidden_requirements(
    pinned: Collection[str], signs: Mapping[str, UseSite]
) -> Iterator[tuple[Requirement, UseSite, str]]:
    for library in filter(HIDDEN.__contains__, pinned):
        for sign, site in signs.items():
            for trigger, names in HIDDEN[library].items():
                if sign == trigger or sign.startswith(f"{trigger}."):
                    why = f"{library} loads it for {trigger.removeprefix('import ')}"
                    yield from ((Requirement(name), site, why) for name in names.split())
