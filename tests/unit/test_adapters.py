import pytest

from swapper.system import adapters


@pytest.mark.parametrize(
    ("vendor", "description", "name", "is_integrated"),
    [
        ("10DE", "NVIDIA GeForce RTX 4070 Laptop GPU", "nvidia", False),
        ("1002", "AMD Radeon RX 7900 XTX", "rocm", False),
        ("1002", "Radeon RX Vega", "rocm", False),
        ("1002", "AMD Radeon(TM) RX Vega 11 Graphics", "rocm", True),
        ("1002", "AMD Radeon(TM) 8060S Graphics", "rocm", True),
        ("8086", "Intel(R) Arc(TM) B580 Graphics", "intel-arc", False),
        ("8086", "Intel(R) Arc(TM) 140V GPU (16GB)", "intel", True),
        ("8086", "Intel(R) UHD Graphics 770", "intel", True),
    ],
)
def test_an_adapter_is_one_gpu_however_many_outputs_it_has(
    vendor, description, name, is_integrated
):
    output = (rf"PCI\VEN_{vendor}&DEV_1A2B&SUBSYS_00000000&REV_A1", description)
    (node,) = adapters.nodes_of([output] * 4)
    assert (node.name, node.is_integrated) == (name, is_integrated)


def test_virtual_adapters_are_no_gpus():
    virtual = [
        ("RdpIdd_IndirectDisplay", "Microsoft Remote Display Adapter"),
        (r"PCI\VEN_15AD&DEV_0405", "VMware SVGA 3D"),
    ]
    assert adapters.nodes_of(virtual) == []
