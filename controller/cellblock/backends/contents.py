"""The main things in the default image, for a model to be told. A test finds each of them there."""

PACKAGES = (
    *("numpy", "pandas", "pyarrow", "duckdb", "scipy", "statsmodels", "scikit-learn", "sympy"),
    *("networkx", "matplotlib", "seaborn", "plotly", "pillow", "opencv-python-headless"),
    *("openpyxl", "xlrd", "xlsxwriter", "python-docx", "python-pptx", "pypdf", "pdfplumber"),
    *("reportlab", "fpdf2", "beautifulsoup4", "lxml", "pyyaml", "requests", "sqlalchemy"),
    *("tabulate", "tqdm", "pytest"),
)
PROGRAMS = ("git", "rg", "jq", "sqlite3", "pdftotext", "file", "patch", "make", "zip", "unzip")
