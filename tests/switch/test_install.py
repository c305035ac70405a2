"""`serrate.install()`, in subprocesses only, so that no parity test compares us with ourselves."""

import os
import re
import textwrap

import pytest

from harness import peers
from harness.samples import OURS_ALONE, SAMPLES, WITHOUT_SAMPLE
from harness.support import assert_succeeds, run_python
from serrate._switch import UPSTREAMS

pytestmark = pytest.mark.unsanitized

PRELUDE = """
import importlib.util, sys, warnings
import pytest, torch, serrate
from tests.switch.install_probe import assert_compiles, assert_modules_switched, assert_switched

def route(name):
    return ": ".join(serrate.routes()[name])
"""
WITHOUT_FBGEMM = 'sys.modules["fbgemm_gpu"] = None'

# Like upstream's C++, this defines its ops when it loads.
LIBRARY = """
import torch

def upstream(*args):
    raise ValueError("upstream's kernel")

library = torch.library.Library({namespace!r}, "DEF")
for schema in {schemas!r}:
    library.define(schema)
    for key in {keys!r}:
        library.impl(schema.partition("(")[0], upstream, key)
torch.keep_alive = getattr(torch, "keep_alive", []) + [library]
"""
TO_DENSE = (
    "jagged_to_padded_dense(Tensor values, Tensor[] offsets, SymInt[] max_lengths, "
    "float padding_value=0) -> Tensor"
)
CUMSUM = "asynchronous_complete_cumsum(Tensor t_in) -> Tensor"
OTHER_CUMSUM = "asynchronous_complete_cumsum(Tensor t_in, int dim=0) -> Tensor"
FP8 = "fused_cat_fp8(Tensor pe, Tensor nope, bool use_ue8m0=False) -> (Tensor, Tensor)"
BUCKETIZE = "fused_bucketized(Tensor[] _0, Tensor[] _1) -> Tensor[] _0"
ENCODE = "ids_encode(Tensor[] _0, Tensor _1) -> Tensor _0"
BREAK = "raise OSError('undefined symbol: _ZN3c10')"


def library(namespace, *schemas, keys=("CPU", "CUDA", "Autograd", "AutogradCPU", "AutogradCUDA")):
    return LIBRARY.format(namespace=namespace, schemas=schemas, keys=keys)


def recis_package(source):
    return {
        "recis/__init__.py": source,
        "recis/nn/__init__.py": "",
        "recis/nn/functional/__init__.py": "",
        "recis/nn/functional/fused_ops.py": "fused_bucketize_gpu = other_function = 'upstream'",
    }


@pytest.fixture
def run(tmp_path):
    """Runs the scripts as one, with `files` ahead of the installed packages."""

    def run(*scripts, files=None):
        for name, source in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(source)
        path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        script = "\n".join(textwrap.dedent(part) for part in (PRELUDE, *scripts))
        process = run_python("-c", script, env=os.environ | {"PYTHONPATH": path})
        assert_succeeds(process)
        assert "Overriding a previously registered kernel" not in process.stderr

    return run


def test_the_switch_takes_every_public_op():
    taken = [name for upstream in UPSTREAMS for name in upstream.ops]
    assert sorted(taken + OURS_ALONE) == sorted([*SAMPLES, *WITHOUT_SAMPLE])


def test_libraries_absent(run):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        assert set(serrate.routes().values()) == {("nowhere", "install() has not been called")}
        torch.compiler.config.cache_key_tag = "mine"
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            serrate.install()
            serrate.install()
        assert torch.compiler.config.cache_key_tag == f"mine+serrate-{serrate.__version__}"
        elsewhere = ThreadPoolExecutor().submit(lambda: torch.compiler.config.cache_key_tag)
        assert elsewhere.result().count("+serrate") == 1
        for namespace in ("fbgemm", "trtllm", "recis"):
            assert_switched(namespace)
        assert_compiles("fbgemm", "dense_to_jagged")
        assert_compiles("trtllm", "fused_cat_fp8")
        assert_compiles("recis", "fused_bucketized")

        import fbgemm_gpu.sparse_ops, recis
        from recis.nn.functional.fused_ops import fused_uint64_mod_gpu
        from recis.nn.functional.hash_ops import farmhash
        assert farmhash is serrate.features.farmhash
        kinds = "array", "embedding", "fused", "hash", "ragged"
        modules = [importlib.import_module(f"recis.nn.functional.{kind}_ops") for kind in kinds]
        ours_alone = set(serrate.features.__all__).difference(*map(vars, modules))
        assert {name for name in ours_alone if "Packed" not in name} == {"Column", "from_arrow"}
        assert fused_uint64_mod_gpu is serrate.features.fused_uint64_mod_gpu
        assert recis.nn.functional.fused_ops.fused_bucketize_gpu.__module__ == "serrate.features"
        from fbgemm_gpu.triton.jagged import triton_jagged_tensor_ops as module
        for name in serrate.jagged.__all__:
            assert getattr(module, name) is getattr(serrate.jagged, name)
        assert_modules_switched()
        assert fbgemm_gpu.__version__ == "1.9.0+serrate"
        assert importlib.util.find_spec("fbgemm_gpu.sparse_ops").name == "fbgemm_gpu.sparse_ops"
        assert importlib.util.find_spec("tensorrt_llm") is None
        with pytest.raises(ModuleNotFoundError, match="No module named 'tensorrt_llm'"):
            import tensorrt_llm

        assert serrate.routes()["fbgemm_gpu.quantize_comm.QuantizedCommCodec"].to == "serrate"
        for to, why in serrate.routes().values():
            assert to == "serrate" or (to == "nowhere" and "serrate does not offer" in why)
        import pickle
        from fbgemm_gpu.split_table_batched_embeddings_ops_training import RESParams
        stored = pickle.dumps(RESParams(res_server_port=7))
        assert b"serrate" not in stored and pickle.loads(stored).res_server_port == 7
        assert "pruning" in route("torch.ops.fbgemm.prune_embedding_tables")
        assert "SSD" in route("fbgemm_gpu.tbe.ssd.SSDTableBatchedEmbeddingBags")
    """
    # A folder that is no package does not count as the library.
    without_recis = 'sys.modules["recis"] = None' if peers.is_installed("recis") else ""
    run(WITHOUT_FBGEMM, without_recis, script, files={"recis/README.md": ""})


def test_a_name_that_we_lack_fails_as_usual_and_mentions_serrate(run):
    script = """
        serrate.install()
        import fbgemm_gpu.tbe.config
        for statement, error, owner in [
            ("import fbgemm_gpu.lacking", ModuleNotFoundError, "fbgemm_gpu"),
            ("import fbgemm_gpu.tbe.lacking.deeper", ModuleNotFoundError, "fbgemm_gpu.tbe"),
            ("from recis.lacking import name", ModuleNotFoundError, "recis"),
            ("from fbgemm_gpu import lacking", ImportError, "fbgemm_gpu"),
            ("from fbgemm_gpu.sparse_ops import lacking", ImportError, "fbgemm_gpu.sparse_ops"),
            ("fbgemm_gpu.tbe.config.lacking", AttributeError, "fbgemm_gpu.tbe.config"),
            ("torch.ops.fbgemm.lacking", AttributeError, "torch.ops.fbgemm"),
            ("torch.ops.recis.lacking", AttributeError, "torch.ops.recis"),
            ("torch.ops.trtllm.lacking", AttributeError, "torch.ops.trtllm"),
        ]:
            with pytest.raises(error, match=f"serrate stands in for {owner}, .* 'lacking'"):
                exec(statement)

        assert importlib.util.find_spec("fbgemm_gpu.lacking") is None
        assert not hasattr(fbgemm_gpu, "lacking") and not hasattr(torch.ops.fbgemm, "lacking")
        torch.library.define("fbgemm::lacking", "(Tensor x) -> Tensor")
        traced = torch.fx.symbolic_trace(lambda x: torch.ops.fbgemm.lacking(x))
        assert "= torch.ops.fbgemm.lacking(x)" in traced.code
    """
    run(WITHOUT_FBGEMM, 'sys.modules["recis"] = None', script)


@pytest.mark.peer("fbgemm")
@pytest.mark.parametrize("before", ["", "import fbgemm_gpu"], ids=["install first", "import first"])
def test_real_fbgemm_present(run, before):
    script = """
        serrate.install()
        import fbgemm_gpu
        assert fbgemm_gpu.__file__ and type(fbgemm_gpu.__loader__).__name__ == "SourceFileLoader"
        assert_switched("fbgemm")
        assert_modules_switched()
        assert_compiles("fbgemm", "jagged_to_padded_dense")
        assert_compiles("fbgemm", "asynchronous_complete_cumsum")
        # FBGEMM has one kernel for its gradient, no kernel, and nothing but a composite.
        for name in ("dense_elementwise_mul", "dense_elementwise_add", "index_select"):
            assert_compiles("fbgemm", f"jagged_{name}")
        with torch.inference_mode(), torch.device("meta"):
            x, offsets, y = torch.ones(3, 4), torch.arange(3), torch.ones(1, 5, 4).half()
            dense = torch.ops.fbgemm.jagged_dense_elementwise_add(x, [offsets], y)
        assert (dense.shape, dense.dtype) == ((2, 5, 4), torch.float32)
    """
    run(before, script)


@pytest.mark.peer("fbgemm")
def test_the_command_lists_the_names_under_their_routes():
    process = run_python("-m", "serrate", "routes")
    assert_succeeds(process)
    groups = re.findall(r"^(\S.*)((?:\n +\S+)+)", process.stdout, re.MULTILINE)
    heading_of = {name: heading for heading, names in groups for name in names.split()}
    training = "fbgemm_gpu.split_table_batched_embeddings_ops_training"
    for name in (
        "torch.ops.fbgemm.offsets_range",
        "torch.ops.fbgemm.create_zch_buffer",
        f"{training}.DoesNotHavePrefix",
    ):
        assert heading_of[name] == "serrate"
    for name in (
        "torch.ops.fbgemm.histogram_binning_calibration",
        "fbgemm_gpu.tbe.ssd.ASSOC",
        f"{training}.PoolingMode",
    ):
        assert heading_of[name] == "upstream: serrate leaves it alone"


@pytest.mark.peer("fbgemm")
@pytest.mark.parametrize(
    "before", ["", 'sys.modules["triton"] = None'], ids=["Triton", "no Triton"]
)
def test_the_real_triton_module_gets_our_functions(run, before):
    script = """
        serrate.install()
        from fbgemm_gpu.triton.jagged import triton_jagged_tensor_ops as module
        assert module.__file__ and module.jagged_to_dense is serrate.jagged.jagged_to_dense
        values, dense = torch.ones(1, 1), torch.full((1, 2, 1), 3.0)
        offsets = [torch.tensor([0, 1])]
        for operation, expected in (("add", [4, 5]), ("mul", [3, 6])):
            function = getattr(module, f"tensor_elementwise_{operation}")
            result = module.jagged_to_dense(values, offsets, [2], 2, function, dense)
            assert result.flatten().tolist() == expected
    """
    run(before, script)


@pytest.mark.cuda
@pytest.mark.peer("fbgemm")
def test_a_triton_function_imported_before_the_switch_still_runs(run):
    run("""
        from fbgemm_gpu.triton.jagged.triton_jagged_tensor_ops import triton_jagged_add_jagged
        serrate.install()
        ones = torch.ones(1, 2, device="cuda")
        assert triton_jagged_add_jagged(ones, ones).tolist() == [[2, 2]]
    """)


@pytest.mark.peer("fbgemm")
def test_the_rest_of_fbgemm_gives_the_same_answers_on_top_of_our_ops(run, device):
    script = """
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
        from harness.support import assert_same_bits

        FbgemmsModule = tbe.DenseTableBatchedEmbeddingBagsCodegen

        def answers():
            torch.manual_seed(0)
            fbgemm, offsets = torch.ops.fbgemm, torch.tensor([0, 2, 2, 7, 8], device=device)
            x = torch.randn(8, 4, device=device, requires_grad=True)
            y = torch.randn(4, 3, 4, device=device, requires_grad=True)
            ids = torch.arange(8, device=device)
            tables = FbgemmsModule([(8, 4), (8, 12)], use_cpu=x.is_cpu)
            results = [
                fbgemm.jagged_2d_to_dense(x, offsets, 3),
                fbgemm.jagged_1d_to_dense(x[:, 0].contiguous(), offsets, 3, -1),
                fbgemm.jagged_dense_elementwise_add(x, [offsets], y),
                fbgemm.jagged_dense_elementwise_add_jagged_output(x, [offsets], y)[0],
                tables(ids, offsets),
            ]
            sum(result.sum() for result in results).backward()
            return results, x.grad, y.grad, tables.weights.grad

        before = answers()
        serrate.install()
        assert_same_bits(answers(), before)
    """
    run(f"device = {device!r}", script)


@pytest.mark.cuda
@pytest.mark.peer("fbgemm")
def test_fbgemms_training_module_gives_the_same_answers_on_top_of_our_ops(run):
    run("""
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
        from harness.support import assert_same_bits

        FbgemmsModule = tbe.SplitTableBatchedEmbeddingBagsCodegen

        def answers():
            torch.manual_seed(0)
            places = tbe.EmbeddingLocation.DEVICE, tbe.EmbeddingLocation.MANAGED_CACHING
            tables = FbgemmsModule(
                [(500, 8, place, tbe.ComputeDevice.CUDA) for place in places],
                cache_precision=tbe.SparseType.FP16,
                stochastic_rounding=False,
                cache_sets=2,
                uvm_host_mapped=True,
            )
            tables.init_embedding_weights_uniform(-1, 1)
            ids, offsets = torch.randint(520, (400,)).cuda(), torch.arange(0, 401, 5).cuda()
            tables(ids, offsets).sum().backward()
            warnings = tables.bounds_check_warning.clone()
            return tables(ids, offsets, torch.rand(400).cuda()), ids, warnings

        before = answers()
        serrate.install()
        assert_same_bits(answers(), before)
        assert before[2] > 0
    """)


@pytest.mark.peer("fbgemm")
@pytest.mark.peer("torchrec")
def test_torchrec_still_finds_the_tables_that_were_built_before_the_switch(run):
    run("""
        from tests.switch.torchrec_probe import fused_bags, table_of
        from torchrec.distributed.utils import _group_sharded_modules

        early = table_of(fused_bags())
        with pytest.warns(UserWarning, match="It stays upstream's"):
            serrate.install()
        late = table_of(fused_bags())
        assert type(late) is serrate.embedding.SplitTableBatchedEmbeddingBagsCodegen
        model = torch.nn.ModuleList([early, torch.nn.ReLU(), late])
        assert _group_sharded_modules(model) == [early, late]
    """)


def test_a_gpu_build_of_fbgemm_keeps_its_memory_ops(run):
    script = """
        serrate.install()
        with pytest.raises(ValueError, match="upstream's kernel"):
            torch.ops.fbgemm.new_managed_tensor(torch.ones(1), [2])
        assert torch.ops.fbgemm.uvm_storage(torch.ones(1)) is False  # This version lacks it.
        assert route("torch.ops.fbgemm.new_managed_tensor") == "upstream: a GPU build keeps it"
        assert serrate.routes()["torch.ops.fbgemm.uvm_storage"].to == "serrate"
        assert route("fbgemm_gpu.tbe.ssd.ASSOC") == "nowhere: its version lacks it"
    """
    source = library("fbgemm", "new_managed_tensor(Tensor self, int[] sizes) -> Tensor")
    run(script, files={"fbgemm_gpu/__init__.py": source})


def test_heavy_libraries_switch_when_the_user_imports_them(run):
    script = """
        serrate.install()
        assert route("torch.ops.recis.fused_hash") == "nowhere: recis has not been imported yet"
        assert not {"tensorrt_llm", "recis"} & sys.modules.keys()
        assert importlib.util.find_spec("recis").loader.is_package("recis")
        from recis.nn.functional.fused_ops import fused_bucketize_gpu, other_function
        import tensorrt_llm
        assert fused_bucketize_gpu is serrate.features.fused_bucketize_gpu
        assert other_function == "upstream"
        assert serrate.routes()["torch.ops.recis.fused_hash"].to == "serrate"
        assert_switched("trtllm")
        assert_switched("recis")  # This version lacks fused_uint64_mod.
        assert_compiles("recis", "fused_bucketized")
    """
    files = recis_package(library("recis", BUCKETIZE))
    run(WITHOUT_FBGEMM, script, files=files | {"tensorrt_llm.py": library("trtllm", FP8)})


@pytest.mark.peer("recis")
@pytest.mark.peer("trtllm")
def test_real_recis_and_tensorrt_llm_kernels_present(run):
    script = """
        import tensorrt_llm
        serrate.install()
        import recis
        assert_switched("trtllm")
        assert_switched("recis", but=("dense_to_ragged", "ragged_tile", "ragged_tile_back"))
        for name in ("fused_uint64_mod", "ids_encode", "fused_multi_hash", "fused_string_mask"):
            assert_compiles("recis", name)
    """
    load = "from harness import peers; peers.required({!r})".format
    files = {} if peers.is_installed("recis") else recis_package(load("recis"))
    run(WITHOUT_FBGEMM, script, files=files | {"tensorrt_llm.py": load("trtllm")})


def test_an_op_with_one_kernel_for_everything_is_taken_over(run):
    script = """
        import recis
        serrate.install()
        assert_switched("recis")
        assert_compiles("recis", "ids_encode")
    """
    # That is how RecIS registers all of its ops.
    source = library("recis", ENCODE, keys=["CompositeImplicitAutograd"])
    run(WITHOUT_FBGEMM, script, files=recis_package(source))


def test_a_native_op_with_a_default_kernel_is_taken_over(run):
    script = """
        import fbgemm_gpu
        serrate.install()
        ids, op = torch.tensor([3]), torch.ops.fbgemm.murmur_hash3
        expected = serrate.ops.murmur_hash3(ids, 0, 0)
        assert op(ids, 0, 0) == expected
        assert torch.compile(op, backend="aot_eager", fullgraph=True)(ids, 0, 0) == expected
    """
    # That is how FBGEMM's GPU build registers it.
    schema = "murmur_hash3(Tensor input, int y, int seed) -> Tensor"
    source = library("fbgemm", schema, keys=["Meta", "CompositeImplicitAutograd", "CPU"])
    run(script, files={"fbgemm_gpu/__init__.py": source})


def test_an_op_with_another_schema_stays_upstreams(run):
    script = """
        with pytest.warns(UserWarning, match="other arguments for asynchronous_complete_cumsum"):
            serrate.install()
        assert_switched("fbgemm", but=["asynchronous_complete_cumsum"])
        with pytest.raises(ValueError, match="upstream's kernel"):
            torch.ops.fbgemm.asynchronous_complete_cumsum(torch.tensor([1]))
        why = "upstream: its arguments differ from serrate's"
        assert route("torch.ops.fbgemm.asynchronous_complete_cumsum") == why
    """
    run(script, files={"fbgemm_gpu/__init__.py": library("fbgemm", TO_DENSE, OTHER_CUMSUM)})


@pytest.mark.parametrize("loaded", ["", library("fbgemm", TO_DENSE, CUMSUM)], ids=["none", "half"])
def test_broken_libraries_are_replaced(run, loaded):
    script = """
        with pytest.warns(UserWarning, match="undefined symbol.*pip uninstall fbgemm-gpu"):
            serrate.install()
        import fbgemm_gpu.sparse_ops
        assert "fbgemm_gpu.docs" not in sys.modules
        assert_switched("fbgemm")

        with pytest.warns(UserWarning, match="recis is installed but cannot be imported"):
            from recis.nn.functional.fused_ops import fused_bucketize_gpu
        assert fused_bucketize_gpu is serrate.features.fused_bucketize_gpu
        assert_switched("recis")
    """
    files = {"fbgemm_gpu/__init__.py": f"import fbgemm_gpu.docs\n{loaded}\n{BREAK}"}
    run(script, files=files | {"fbgemm_gpu/docs.py": ""} | recis_package(BREAK))


def test_a_broken_tensorrt_llm_still_fails_to_import_and_its_op_is_ours(run):
    script = """
        serrate.install()
        for _ in range(2):
            with pytest.raises(OSError, match="undefined symbol"):
                import tensorrt_llm
        assert_switched("trtllm")
    """
    run(WITHOUT_FBGEMM, script, files={"tensorrt_llm.py": BREAK})


def test_a_broken_library_that_holds_one_of_our_names_must_go(run):
    script = """
        with pytest.raises(ImportError, match="cannot take over. Run: pip uninstall fbgemm-gpu"):
            serrate.install()
    """
    run(script, files={"fbgemm_gpu/__init__.py": library("fbgemm", OTHER_CUMSUM) + BREAK})
