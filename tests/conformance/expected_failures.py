"""The recorded cases that are known to fail, and why. One that starts to pass must be taken out."""

# It records the order that TensorFlow's kernel happens to give with sorted=False.
UNSORTED = "topk/rank2_k5"

# It is computed in float32 and judged as float64, and the record is 4e-7 from the exact result.
ROUNDING = "adjust_hue/rank3_float64"

# An input declares no rank, which ONNX needs.
NO_RANK = """
    accumulate_n/rank0 assert_equal/scalar_float32 assert_equal/scalar_rank1_float32
    assert_greater/scalar_float32 assert_greater_equal/scalar_float32
    assert_greater_equal/scalar_rank1_float32 assert_less/scalar_rank1_float32
    assert_less_equal/scalar_float32 assert_less_equal/scalar_rank1_float32
    assert_none_equal/scalar_float32 assert_none_equal/scalar_rank1_float32
    assert_positive/scalar_float32 broadcast_to/1_2,1 broadcast_to/1_4 case/cond_1b case/cond_2
    case/cond_3 case/cond_default dtype_tests/add__bfloat16_rank0_1 dtype_tests/add__double_rank0_1
    dtype_tests/add__float16_rank0_1 dtype_tests/add__float32_rank0_1
    dtype_tests/add__float64_rank0_1 dtype_tests/add__half_rank0_1
    emptyArrayTests/fill__fill_0-0-3_val3 emptyArrayTests/range__2_2_2
    emptyArrayTests/realdiv__empty1_scalar emptyArrayTests/realdiv__scalar_empty1
    fake_quant/min_max_vars__rank1_0_1_8bit fake_quant/min_max_vars__rank1_0_1_8bit_narrow
    fake_quant/min_max_vars__rank1_1_5_4bit_narrow fake_quant/min_max_vars__rank2_0_2_8bit
    fill/fill_3-1_val3 histogram_fixed_width/rank0 identity/identity_rank0 losses/absdiff_rank0
    losses/huber_diff_rank0 losses/l2_loss_rank0 losses/log_loss_rank0 losses/mse_rank0
    max/scalar_broadcasting_float64 misc/identity_n_4 misc/non2d_1 misc/simpleif_0
    misc/simplewhile_0_alt misc/simplewhile_1 ones_like/rank0 pow/rank0
    reductions/add_n_single_scalar reductions/max_scalar reductions/mean_scalar
    reductions/normalize_moments reductions/normalize_moments_rank3
    reductions/normalize_moments_shift reductions/prod_scalar reductions/sum_scalar rint/rank0
    stack/rank0_axis-1 stack/rank0_axis0 stopGradient/rank0 transforms/greater_3,4_
    transforms/greater_equal_3,4_ transforms/less_3,4_ transforms/less_equal_3,4_
    transforms/max_3,4_ transforms/min_3,4_ transforms/mul__3,4 transforms/sub__3,4 truncatemod/1_4
    while1/iter_1 while1/iter_3
"""

# ONNX has no such op.
NOT_IN_ONNX = """
    betainc/rank1_float32 betainc/rank2_float32 betainc/rank2_float64
    igamma/float32 igamma/float64 igammac/float32
    misc/zeta_rank3 polygamma/float32 polygamma/float64 svd/rank2_3,3_full_noUv
    svd/rank2_3,3_full_uv svd/rank2_3,3_noFull_noUv svd/rank2_3,3_noFull_uv svd/rank2_4,3_full_uv
    svd/rank2_4,3_noFull_noUv svd/rank2_4,3_noFull_uv svd/rank3_2,3,3_full_noUv
    svd/rank3_2,3,3_full_uv svd/rank3_2,4,3_noFull_noUv svd/rank3_2,4,3_noFull_uv
    svd/rank4_2,2,3,3_full_noUv svd/rank4_2,2,3,3_full_uv svd/rank4_2,2,3,3_noFull_noUv
    svd/rank4_2,2,3,3_noFull_uv
"""

# ONNX Runtime's Python interface cannot take or return bfloat16 arrays.
BFLOAT16 = """
    bitcast/from_bfloat16_to_bfloat16 bitcast/from_bfloat16_to_float32
    bitcast/from_bfloat16_to_float64 bitcast/from_bfloat16_to_half bitcast/from_bfloat16_to_int16
    bitcast/from_bfloat16_to_int32 bitcast/from_bfloat16_to_int64 bitcast/from_bfloat16_to_int8
    bitcast/from_bfloat16_to_uint16 bitcast/from_bfloat16_to_uint32 bitcast/from_bfloat16_to_uint64
    bitcast/from_bfloat16_to_uint8 bitcast/from_float64_to_bfloat16 bitcast/from_half_to_bfloat16
    bitcast/from_int32_to_bfloat16 bitcast/from_int64_to_bfloat16
    bitcast/from_rank2_bfloat16_to_int16 bitcast/from_rank2_bfloat16_to_int32
    bitcast/from_rank2_bfloat16_to_int64 bitcast/from_rank3_bfloat16_to_int64
    bitcast/from_rank3_bfloat16_to_int8 check_numerics/rank4_bfloat16
    dtype_tests/add__bfloat16_rank2
"""

# A rank, an axis or a size is known only when the graph runs.
KNOWN_TOO_LATE = """
    bincount/rank0_weights logsumexp/rank0 losses/absdiff_rank1_weights_1
    losses/absdiff_rank2_weights_1 losses/absdiff_rank3_weights_1 losses/mse_rank1_weights_1
    losses/mse_rank2_weights_1 losses/mse_rank3_weights_1 misc/non2d_0A pad/rank1Pone_const0
    pad/rank1Pzero_const0 pad/rank1Pzero_const10 pad/rank2Pone_const0 pad/rank2Pzero_const0
    pad/rank3Pone_const0 pad/rank3Pone_const10 pad/rank3Pzero_const0 pad/rank3Pzero_const10
"""

# By set and check. Every other case must pass.
EXPECTED_FAILURES = {
    ("tensorflow.zip", "outputs"): [UNSORTED, ROUNDING],
    ("tensorflow.zip", "gradients"): [UNSORTED],
    ("tensorflow.zip", "export"): [
        UNSORTED,
        ROUNDING,
        NO_RANK,
        NOT_IN_ONNX,
        BFLOAT16,
        KNOWN_TOO_LATE,
    ],
}
