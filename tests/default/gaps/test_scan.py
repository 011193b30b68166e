import os
import subprocess

import pytest

from hva.gaps.proposals import existing, of_kind, only_for_cuda, propose
from hva.gaps.scan import scan


@pytest.fixture
def sites(tmp_path):
    def sites(source, name="a.cc", known=()):
        (tmp_path / name).write_text(source)
        return scan(str(tmp_path), known)[0]

    return sites


def names(sites):
    return [site.name for site in sites]


def test_it_sees_calls_through_wrappers_and_version_suffixes(sites):
    source = """
        NCCLCHECK(wrap_ibv_alloc_pd(&pd, context));
        return wrap_direct_ibv_reg_mr(pd);
        IBV_CHECK(symbols, symbols.ibv_internal_create_cq, NULL);
        CUCHECK(pfn_cuMemCreate (&handle));  if (CUPFN(cuLaunchKernelEx)) x = 2 * 1'000 + cuMemAlloc_v2(&p, '"');
        else hipGetDevicePropertiesR0600(&p, 0); rdma_connect(id); mlx5dv_init_obj(o);
        #define EXPORT(p) hsa_amd_portable_export_dmabuf_v2(p)
    """
    expected = """ibv_alloc_pd ibv_reg_mr ibv_create_cq cuMemCreate cuLaunchKernelEx cuMemAlloc hipGetDeviceProperties
        rdma_connect mlx5dv_init_obj hsa_amd_portable_export_dmabuf_v2"""
    assert names(sites(source)) == expected.split()


@pytest.mark.parametrize(
    ("source", "call"),
    [
        ("CHECK(lazy_cuMemCreate(&h));", "cuMemCreate"),
        ("int our_dl_cuMemMap(int x) { return table[3](x); } void f() { our_dl_cuMemMap(1); }", "cuMemMap"),
        ("lazyCuMemMap(p);", "cuMemMap"),
        ("(*p_hipMalloc)(&p);", "hipMalloc"),
        ("CUresult (*pcuMemFree)(int); CUresult (*pcuMemMap)(int); void f() { return (*pcuMemMap)(1); }", "cuMemMap"),
        ("verbs.ibvRegMr(pd);", "ibv_reg_mr"),
        ("CHECK(WrapIbvPostSend(qp));", "ibv_post_send"),
        ("api.cuMemMap_fn(p);", "cuMemMap"),
        ("rdma_shim_ibv_reg_mr(pd);", "ibv_reg_mr"),
        ("real_fi_getinfo(1);", "fi_getinfo"),
        ("CUCHECK(table, cuMemMap(p));", "cuMemMap"),
        ("status = CUPFN(table, cuDeviceGetAttribute)(&n);", "cuDeviceGetAttribute"),
        ("DRIVER_CALL(cuMemMap, p, size);", "cuMemMap"),
        ("RETRY(fi_send, ep);", "fi_send"),
        ('LOAD_SYM(handle, "ibv_reg_mr", ftable->reg_mr); ftable.reg_mr(pd);', "ibv_reg_mr"),
        ('cuda = dlsym(handle,\n "cuMemAlloc_v2");', "cuMemAlloc"),
        ("struct ibv_qp *qp; qp->context->ops.post_send(qp);", "ibv_post_send"),
        ("#define DRV(t, name, ...) \\\n t->pfn_cu##name()\nDRV(at(1, 2), MemMap, p); // DRV(t, Init)", "cuMemMap"),
        ('#define VERB(name) dlsym(handle, "ibv_" #name)\nVERB(alloc_pd);', "ibv_alloc_pd"),
    ],
)  # fmt: skip
def test_it_sees_a_call_through_a_wrapper_of_any_kind(sites, source, call):
    assert names(sites(source)) == [call]


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("#define DRV(name) cu##name\n#define OUTER(x) DRV(x)\nOUTER(MemMap)(p);", "DRV (a.cc)"),
        ('const char *all[] = {"cuMemMap"};', "cuMemMap"),
        ("int our_rdma_connect(int x) { return x; } void f() { our_rdma_connect(1); }", "our_rdma_connect"),
        ("int ourCuMemAlloc(int x) { return x; } void f() { ourCuMemAlloc(1); }", "ourCuMemAlloc"),
        ("cuMemFrobnicate(p); lazy_cuNewest(p); rdma_rank(3);", "cuMemFrobnicate, cuNewest, rdma_rank"),
        ('snprintf(name, 64, "ibv_%s", verb); dlsym(h, name);', "a.cc:1"),
        ('puts("cuda");\nvoid *f = dlsym(h, ("cu" + name).c_str());', "a.cc:2"),
        ("fi_newest(ep);", "fi_newest"),
        ("cudaGetParameterBuffer(8, 8);", "cudaGetParameterBuffer"),
    ],
)
def test_what_may_be_a_call_and_is_not_counted_is_noted(tmp_path, source, named):
    (tmp_path / "a.cc").write_text(source)
    found = scan(str(tmp_path), ())
    real, notes = existing(found.sites, ())
    assert (real, [note.rpartition(": ")[2] for note in (*found.notes, *notes)]) == ([], [named])


def test_a_call_exists_if_a_check_has_made_it_and_a_twin_only_if_hip_has_it(sites):
    assert names(existing(sites("cuNewest();"), {"cuNewest"})[0]) == ["cuNewest"]
    real, (note,) = existing(of_kind(sites("cudaFree(p); cuMulticastUnbind(h);"), "hip"), ())
    assert (names(real), note.endswith(": hipMulticastUnbind")) == (["hipFree"], True)


def test_it_names_the_other_libraries_that_a_source_uses(tmp_path):
    source = 'MPI_Init(0, 0); wrap_nvmlInit(); dlsym(h, "gdr_open"); /* ucp_init(); */ OMPI_Thing(); int doca_flag;'
    (tmp_path / "a.cc").write_text(source)
    assert scan(str(tmp_path), ()).unscanned == ["GDRCopy", "MPI", "NVML"]


def test_it_passes_over_comments_strings_types_and_prototypes(sites):
    source = r"""
        // hipFree(p); \
        hipFree(q);
        /* hipFree(p);
           hipFree(p); */
        puts("a \" hipFree(p) // "); const char *k = R"k(hipFree(")")k";
        hipError_t hipFree(void *);
        struct ibv_pd *ibv_alloc_pd(struct ibv_context *);
        hipStream_t(0); kind = hipMemcpyHostToDevice; cull(x);
        hipMalloc(&p, 4);
    """
    assert [(site.name, site.line) for site in sites(source)] == [("hipMalloc", 10)]


def test_python_has_its_own_comments_and_strings(sites):
    source = "# cuInit(0)\n'''\ncuInit(0)'''\nx = 7 // driver.cuMemAlloc(4) + len('cuInit(0)')"
    assert names(sites(source, "a.py")) == ["cuMemAlloc"]


def test_a_function_of_the_trees_own_is_no_drivers_unless_it_is_known_or_a_weak_stub(sites):
    source = """
        int cudaFromOurs(int) __attribute((weak));
        int cudaFromOurs(int) { return 1; }
    """ + "\n" * 200 + """
        static int rdma_helper(int x) { return x; }
        static inline int ibv_post_send(void *qp) { return 0; }
        void f() { rdma_helper(1); ibv_post_send(0); cudaFromOurs(1); }
    """  # fmt: skip
    assert names(sites(source, known={"ibv_post_send"})) == ["ibv_post_send", "cudaFromOurs"]


def test_when_is_the_loosest_version_guard_around_a_call(sites):
    source = """
        #if CUDART_VERSION >= 12030
          cuBoth(); cuNew(); ibv_any();
        #ifdef X
          cuNested();
        #endif
        #elif CUDA_VERSION >= 11070 // older
          cuBoth();
        #else
          cuOld();
        #endif
        #if HIP_VERSION >= 70100000 && defined(X)
          hipNew(); hipSometimes();
        #else
          hipFallback();
        #endif
        #if ROCM_VERSION >= 60200 || defined(X)
          hipSometimes();
        #endif
    """
    assert {item.call: item.when.removesuffix("applies") for item in propose("", sites(source), {}).items} == {
        "cuBoth": "cuda>=11.7;", "cuNew": "cuda>=12.3;", "cuNested": "cuda>=12.3;", "cuOld": "cuda<11.7;cuda<12.3;",
        "ibv_any": "", "hipNew": "rocm>=7.1;", "hipSometimes": "", "hipFallback": "",
    }  # fmt: skip


def test_a_runtime_call_counts_through_its_driver_call_and_under_hip_through_its_twin(sites):
    found = sites("cudaMalloc(&p); cudaHostAlloc(&p); cudaGetLastError(); ibv_reg_mr(p);")
    recorded = {"one": ["cuMemAlloc_v2", "hipGetLastError"], "two": ["hipHostMalloc"]}

    def covered(kind):
        return {item.call: item.covered_by for item in propose("", of_kind(found, kind), recorded).items}

    assert covered("cuda") == {"cudaMalloc": ("one",), "cudaHostAlloc": (), "cudaGetLastError": ("one",)}
    assert covered("hip") == {"hipMalloc": (), "hipHostMalloc": ("two",), "hipGetLastError": ("one",)}
    assert covered("verbs") == {"ibv_reg_mr": ()}


def test_binaries_odd_encodings_loops_and_pipes_do_not_stop_it(tmp_path):
    (tmp_path / "blob.c").write_bytes(b"ab\0cuInit(0)")
    (tmp_path / "latin.c").write_bytes(b"/* caf\xe9 */ cuLatin();")
    (tmp_path / "wide.c").write_text("cuWide();", encoding="utf-16")
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "self.c").symlink_to("self.c")
    os.mkfifo(tmp_path / "pipe.c")
    found, notes, _ = scan(str(tmp_path), ())
    assert (names(found), notes) == (["cuLatin", "cuWide"], ["left out blob.c:1: this is not a text file"])


def test_a_shared_library_gives_its_imports_and_what_it_looks_up(tmp_path):
    source = 'int hipMalloc(void); void *dlsym(void *, const char *); void f(void) { hipMalloc(); dlsym(0, "ibv_x"); }'
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "liba.so"], input=source.encode(), check=True
    )
    assert names(scan(str(tmp_path / "liba.so"), ())[0]) == ["hipMalloc", "ibv_x"]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("a.rs", "match cuOne(0) { _ => () } while cuTwo(s) { } for x in cuThree() { }"),
        ("a.go", "switch cuOne(0) { }; for cuTwo(s) { }; range cuThree()"),
        ("a.py", "while cuOne(0): pass\nif x: pass\nelif cuTwo(s): yield cuThree()"),
        ("a.cc", "throw cuOne(0); co_return cuTwo(s);\n#define last cuThree()"),
    ],
)
def test_a_keyword_before_a_call_is_no_return_type(sites, name, source):
    assert names(sites(source, name)) == ["cuOne", "cuTwo", "cuThree"]


def test_under_hip_what_only_a_cuda_build_compiles_is_left_out(sites):
    source = """
        #if CUDART_VERSION >= 12010
          cuMulticastCreate(); cudaFree(p);
        #else
          cudaMalloc(&p);
        #endif
        #if CUDART_VERSION >= 11030 || ROCM_VERSION >= 60100
          cudaFree(p);
        #endif
    """
    assert [(site.name, site.line) for site in of_kind(sites(source), "hip")] == [("hipMalloc", 5), ("hipFree", 8)]
    assert only_for_cuda(sites(source)) == ["cuMulticastCreate"]


def test_libfabrics_calls_count_inline_ones_and_those_behind_wrappers_and_tables(sites):
    source = """
        struct fi_efa_ops_gda *gda_ops;
        template <typename T> struct closer { void operator()(T *it) const { int rc = fi_close(&it->fid); } };
        std::unique_ptr<fi_info, void (*)(fi_info *)> info(fi_allocinfo(), fi_freeinfo);
        ssize_t rc = fi_tsend(ep, data, size, fi_mr_desc (mr), to, tag, context);
        return loaded->fi_getinfo(version) ?: gda_ops->query_qp_wqs(ep, &sq, &rq);
    """
    found = sites(source)
    expected = "fi_close fi_allocinfo fi_freeinfo fi_tsend fi_mr_desc fi_getinfo fi_efa_ops_gda.query_qp_wqs"
    assert names(found) == names(of_kind(found, "ofi")) == expected.split()
    assert (of_kind(found, "verbs"), only_for_cuda(found)) == ([], [])


def test_what_only_looks_like_a_call_of_libfabric_is_none(sites):
    source = """
        rail::rail() : fi_addr(0), context(fi_context2()) { auto *made = new fi_info(); to = fi_addr_t(1); }
        if (version >= FI_VERSION(1, 18) && sizeof(struct fi_mr_attr)) fi_inject_a_fault(3), wifi_send(x);
        struct fid_domain *fi_domain; use(fi_domain); table_ops->query(name);
        int fi_send(struct fid_ep *ep);
    """
    assert existing(sites(source), ())[0] == []


def test_a_shared_library_says_that_it_hides_libfabrics_inline_calls(tmp_path):
    source = 'int fi_getinfo(void); const char *f(void) { return fi_getinfo() ? "fi_info" : "fi_addr"; }'
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "liba.so"], input=source.encode(), check=True
    )
    found, (note,), _ = scan(str(tmp_path / "liba.so"), ())
    assert names(found) == ["fi_getinfo"]
    assert "inline" in note


def test_a_class_or_a_method_of_the_trees_own_is_no_drivers(sites):
    source = """
        class rdma_request : public base {};
        inline device *domain::rdma_device_of() { return new rdma_request(); }
        void f() { it->rdma_device_of(); if (::rdma_connect(id)) { return cm::rdma_accept(id); } }
    """
    assert names(sites(source)) == ["rdma_connect", "rdma_accept"]
