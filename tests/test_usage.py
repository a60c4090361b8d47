"""The product as users meet it: the command, the examples and the manual."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import dpprims as dp
from examples import train_digits
from tests.support import python

ROOT = Path(__file__).parents[1]


def test_digits_are_learned_on_the_tuned_variants():
    with dp.profile() as profile:
        assert train_digits.main() >= 0.97
    assert all(record.kernel.startswith("cpu_") for record in profile.records)


def test_a_users_own_variant():
    said = python((ROOT / "examples/custom_variant.py").read_text()).stdout
    assert "* narrow_rows" in said
    assert "[  0.  10. 200.]" in said
    assert "narrow_rows    does not take float16 input" in said


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_the_manuals_code_runs_and_its_links_hold(page):
    text = page.read_text()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()
    if blocks := re.findall(r"```python\n(.*?)```", text, re.S):
        python("\n".join(blocks))


@pytest.mark.parametrize("imports", ["dpnp, dpprims", "dpprims, dpnp"])
def test_the_cpu_is_found_in_either_order_of_imports(imports):
    python(f"import {imports}; assert dpnp.ones(1).sycl_device.is_cpu", OCL_ICD_FILENAMES=None)


@pytest.mark.parametrize("imports", ["dpnp, dpprims", "dpprims, dpnp"])
def test_the_cpu_is_found_through_the_distributions_opencl_loader(imports, require_tool):
    require_tool("ocloc")  # its package depends on that loader
    code = f"""
        import os, {imports}
        assert dpprims.activation(dpnp.ones(1, dtype="float32"), "relu").sycl_device.is_cpu
        assert "OCL_ICD_VENDORS" not in os.environ
        assert "/usr/lib/x86_64-linux-gnu/libOpenCL" in open("/proc/self/maps").read()
    """
    python(code, OCL_ICD_FILENAMES=None, LD_LIBRARY_PATH="/usr/lib/x86_64-linux-gnu")


def test_a_users_own_drivers_stay_listed():
    done = python("import os, dpprims; print(os.environ['OCL_ICD_FILENAMES'])", OCL_ICD_FILENAMES="libmine.so")
    assert re.fullmatch(r"libmine\.so:/.*libintelocl\.so\n", done.stdout)


def test_the_devices_command(monkeypatch):
    command = [Path(sys.executable).with_name("dpprims"), "devices"]
    assert "opencl:cpu:0" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "cuda:*")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "pip install" in done.stderr


def test_every_package_is_in_the_wheel():
    listed = set(re.findall(r'^    "(dpprims[\w.]*)",$', (ROOT / "pyproject.toml").read_text(), re.M))
    folders = [
        init.parent.relative_to(ROOT)
        for top in ("dpprims", "kernels", "selector")
        for init in (ROOT / top).rglob("__init__.py")
    ]
    assert listed == {"dpprims." * (folder.parts[0] != "dpprims") + ".".join(folder.parts) for folder in folders}
