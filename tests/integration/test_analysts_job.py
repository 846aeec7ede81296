"""An analyst's day, as a model would write it, through MCP in one session with default settings."""

import base64
import re
import zipfile

import mcp
import pytest

from cellblock.frontends.mcp import client_config
from cellblock.settings import Settings

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(600)]

BEIJING, CAIRO = "北京", "القاهرة"
MESSY_CSV = f"\ufeffcity; sales\r\n{BEIJING};1.200,5\r\n\r\n{CAIRO}; n/a\r\n{CAIRO};800,0\r\n"
MAKE_THE_OTHER_INPUTS = """
sqlite3 shop.db 'create table visits(n); insert into visits values (4), (5), (6)'
python - <<'END'
import openpyxl, fpdf
book = openpyxl.Workbook()
for row in [("ads", "orders"), (1, 3), (2, 5), (3, 8), (4, 9)]:
    book.active.append(row)
book.save("ads.xlsx")
page = fpdf.FPDF(); page.add_page(); page.set_font("Helvetica"); page.cell(text="Target: 2500")
page.output("plan.pdf")
END
"""
READ = """
import sqlite3, pandas as pd, pdfplumber
ads = pd.read_excel("/workspace/ads.xlsx")
sales = pd.read_csv("sales.csv", sep=";", decimal=",", thousands=".", skipinitialspace=True)
sales = sales.dropna()
visits = pd.read_sql("select n from visits", sqlite3.connect("shop.db"))
with pdfplumber.open("plan.pdf") as plan:
    print(len(ads), sales.sales.sum(), visits.n.sum(), plan.pages[0].extract_text())
"""
ANALYSE = """
from scipy import stats
from sklearn.linear_model import LinearRegression
import statsmodels.formula.api as smf
print(f"{stats.ttest_ind([1, 2, 3], visits.n).statistic:.3f}")
print(f"{smf.ols('orders ~ ads', ads).fit().params['ads']:.2f}")
print(f"{LinearRegression().fit(ads[['ads']], ads.orders).intercept_:.2f}")
"""
DRAW = """
import matplotlib.pyplot as plt, seaborn as sns
sns.set_theme()
sns.barplot(sales, x="city", y="sales").set_title("销售额 / المبيعات")
plt.savefig("/tmp/chart.png")
plt.show()
"""
REPORT = """
import docx
from reportlab.platypus import Image, SimpleDocTemplate, Table
sales.to_excel("/workspace/report.xlsx", index=False)
word = docx.Document(); word.add_paragraph(sales.to_markdown()); word.add_picture("/tmp/chart.png")
word.save("report.docx")
story = [Table([["Total", sales.sales.sum()]]), Image("/tmp/chart.png", 320, 240)]
SimpleDocTemplate("report.pdf").build(story)
"""
TEST = """
cat > test_report.py <<'END'
import pandas, pypdf
def test_the_totals_agree():
    total = pandas.read_excel("report.xlsx").sales.sum()
    assert str(total) in pypdf.PdfReader("report.pdf").pages[0].extract_text()
END
pytest -q test_report.py
"""


@pytest.fixture
async def client(open_box, place):
    open_box()  # It stops the gateway afterwards.
    config = client_config(Settings.load(**place))["mcpServers"]["cellblock"]
    async with mcp.Client(mcp.StdioServerParameters(**config)) as client:
        yield client


async def test_files_are_read_analysed_drawn_reported_and_tested(client, place):
    async def call(tool, **arguments):
        result = await client.call_tool(tool, arguments | {"timeout": 200})
        assert not result.is_error, result.content
        assert "Warning" not in result.content[0].text
        return result.content

    async def python(code):
        return await call("python", cells=[{"code": code}])

    workspace = place["workspace"]
    (workspace / "sales.csv").write_bytes(MESSY_CSV.encode())
    await call("bash", command=MAKE_THE_OTHER_INPUTS)

    assert "4 2000.5 15 Target: 2500\n" in (await python(READ))[0].text
    assert "-3.674\n2.10\n1.00\n" in (await python(ANALYSE))[0].text
    words, chart = await python(DRAW)
    assert "font" not in words.text and base64.b64decode(chart.data).startswith(b"\x89PNG")
    await python(REPORT)
    with zipfile.ZipFile(workspace / "report.docx") as word:
        assert CAIRO in word.read("word/document.xml").decode()
    assert re.search(r"\b1 passed", (await call("bash", command=TEST))[0].text)
