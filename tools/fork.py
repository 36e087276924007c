"""Adds the types of PrismML's fork to a mainline tree, since the fork itself is in no package."""

from pathlib import Path

# Written from the formats' description, apart from Ternel's own decoders.
DOT_PRODUCT_SOURCE = r"""
static int fork_weight(const uint8_t * block, int is_base3, int e) {
    static const int powers[] = {1, 3, 9, 27, 81};
    if (!is_base3) return (block[2 + e/4] >> 2*(e%4) & 3) - 1;
    const int byte  = e < 80 ? e%16 : e < 120 ? 16 + (e - 80)%8 : 24 + (e - 120)%2;
    const int digit = e < 80 ? e/16 : e < 120 ? (e - 80)/8      : (e - 120)/2;
    return ((uint8_t) (block[byte]*powers[digit]) * 3 >> 8) - 1;
}

static float fork_dot(int n, const uint8_t * x, int is_base3, const void * vy, int is_q8_K) {
    float total = 0;
    for (int i = 0; i < n/128; i++, x += is_base3 ? 28 : 34) {
        const float d = GGML_CPU_FP16_TO_FP32(*(const ggml_half *) (x + (is_base3 ? 26 : 0)));
        const block_q8_0 * y = (const block_q8_0 *) vy + 4*i;
        const block_q8_K * k = (const block_q8_K *) vy + i/2;
        float sum = 0;
        for (int sub_block = 0; sub_block < 4; sub_block++) {
            const int8_t * values = is_q8_K ? k->qs + i%2*128 + 32*sub_block : y[sub_block].qs;
            int dot = 0;
            for (int e = 0; e < 32; e++) dot += fork_weight(x, is_base3, 32*sub_block + e) * values[e];
            sum = fmaf(is_q8_K ? 1 : GGML_CPU_FP16_TO_FP32(y[sub_block].d), dot, sum);
        }
        total = fmaf(is_q8_K ? d*k->d : d, sum, total);
    }
    return total;
}
"""
SELECT_TRAITS = """
static const struct ggml_type_traits_cpu * fork_traits(const struct ggml_tensor * weights) {
    static const struct ggml_type_traits_cpu q8_0 = {
        .vec_dot = ggml_vec_dot_pq2_0_q8_0, .vec_dot_type = GGML_TYPE_Q8_0,
    };
    return weights->type == 142 && weights->ne[0] % QK_K ? &q8_0 : &type_traits_cpu[weights->type];
}
"""
SIGNATURE = "(int n, float * s, size_t bs, const void * vx, size_t bx, const void * vy, size_t by, int nrc)"


def replace_text(file: Path, old: str, new: str) -> None:
    text = file.read_text()
    if old not in text:
        raise ValueError(f"{file} does not contain {old!r}")
    file.write_text(text.replace(old, new))


def append_text(file: Path, text: str) -> None:
    file.write_text(file.read_text() + text)


def add_types(tree: Path, pq2_0_activation: str) -> None:
    ggml = tree / "ggml"
    cpu = ggml / "src" / "ggml-cpu"
    replace_text(ggml / "include" / "ggml.h", "GGML_TYPE_COUNT   = 43", "GGML_TYPE_COUNT   = 144")
    append_text(cpu / "quants.c", DOT_PRODUCT_SOURCE)
    for name, is_base3, is_q8_k in (("pq2_0_q8_0", 0, 0), ("pq2_0_q8_K", 0, 1), ("ptq1_0_q8_0", 1, 0)):
        function = f"void ggml_vec_dot_{name}{SIGNATURE}"
        append_text(cpu / "quants.h", f"#ifndef __cplusplus\n{function};\n#endif\n")
        append_text(cpu / "quants.c", f"{function} {{ *s = fork_dot(n, vx, {is_base3}, vy, {is_q8_k}); }}\n")
    entry = "    [GGML_TYPE_Q2_0] = {"
    for type_id, name, size, activation in ((142, "pq2_0", 34, pq2_0_activation), (143, "ptq1_0", 28, "q8_0")):
        fields = f'.type_name = "{name}", .blck_size = 128, .type_size = {size}, .is_quantized = true'
        replace_text(ggml / "src" / "ggml.c", entry, f"    [{type_id}] = {{ {fields} }},\n{entry}")
        # `ternel check` takes this symbol as the sign that the type exists.
        append_text(ggml / "src" / "ggml-quants.c", f"GGML_API void dequantize_row_{name}(void) {{ abort(); }}\n")
        fields = f".vec_dot = ggml_vec_dot_{name}_{activation}, .vec_dot_type = GGML_TYPE_{activation.upper()}"
        replace_text(cpu / "ggml-cpu.c", entry, f"    [{type_id}] = {{ {fields}, .nrows = 1 }},\n{entry}")


def make_recent(tree: Path) -> None:
    """PQ2_0 takes Q8_K, as in the fork since late September 2026."""
    add_types(tree, "q8_K")
    # Rows that are not whole Q8_K blocks take Q8_0.
    file = tree / "ggml" / "src" / "ggml-cpu" / "ggml-cpu.c"
    getter = "const struct ggml_type_traits_cpu * ggml_get_type_traits_cpu("
    text = file.read_text().replace(getter, SELECT_TRAITS + getter)
    for index, weights in (("type", "src0"), ("src0->type", "src0"), ("node->src[0]->type", "node->src[0]")):
        text = text.replace(f"type_traits_cpu[{index}].vec_dot", f"fork_traits({weights})->vec_dot")
    file.write_text(text)


def make_old(tree: Path) -> None:
    """PQ2_0 takes Q8_0, and type 42 has 128 weights a block, as up to prism-b9601."""
    add_types(tree, "q8_0")
    source = tree / "ggml" / "src"
    replace_text(source / "ggml-common.h", "#define QK2_0 64", "#define QK2_0 128")
    replace_text(
        source / "ggml-cpu" / "quants.c",
        "for (int k = 0; k < 2; k++) {\n            const block_q8_0 * GGML_RESTRICT yb = &y[i * 2 + k];",
        "for (int k = 0; k < 4; k++) {\n            const block_q8_0 * GGML_RESTRICT yb = &y[i * 4 + k];",
    )
