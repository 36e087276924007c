"""Source edits that simulate a future host, and that shorten the build of ik_llama.cpp."""

from pathlib import Path

from fork import replace_text

# Its repacking is a plain copy, so the host's usual kernels still compute these weights.
REPACK_Q2_0_AND_F32 = """
    static struct : ggml::cpu::repack::tensor_traits_base {
        bool work_size(int, const ggml_tensor *, size_t &) override { return false; }
        bool compute_forward(ggml_compute_params *, ggml_tensor *) override { return false; }
        int repack(ggml_tensor * t, const void * data, size_t size) override { return !memcpy(t->data, data, size); }
    } identity_repacking;
    if (cur->type == GGML_TYPE_Q2_0 || cur->type == GGML_TYPE_F32) return &identity_repacking;
"""


def alter_ops(tree: Path) -> None:
    """Repacks Q2_0 like PrismML's fork and F32 like KleidiAI, and doubles every TQ2_0 matmul and every RMS_NORM."""
    cpu = tree / "ggml" / "src" / "ggml-cpu"
    opening = "ggml_repack_get_optimal_repack_type(const struct ggml_tensor * cur) {"
    replace_text(cpu / "repack.cpp", opening, opening + REPACK_Q2_0_AND_F32)
    call = "ggml_compute_forward_mul_mat(params, tensor);"
    doubling = """
        ggml_barrier(params->threadpool);
        if (params->ith == 0 && tensor->src[0]->type == GGML_TYPE_TQ2_0)
            ggml_vec_scale_f32(ggml_nelements(tensor), tensor->data, 2);
    """
    replace_text(cpu / "ggml-cpu.c", call, call + doubling)
    replace_text(cpu / "ops.cpp", "1.0f/sqrtf(mean + eps)", "2.0f/sqrtf(mean + eps)")


def trim_ik(tree: Path) -> None:
    """Keeps flash attention for heads of 128 and 256, since each size takes a minute or more to compile."""
    for file in (tree / "ggml" / "src" / "iqk" / "fa").glob("*.cpp"):
        if file.stem not in ("iqk_fa_128_128", "iqk_fa_256_256"):
            headers = '#include "iqk/iqk_config.h"\n#include "iqk/fa/iqk_fa_templates.h"\n'
            file.write_text(f"{headers}IQK_FA_CASE({file.stem}) {{ return false; }}\n")
