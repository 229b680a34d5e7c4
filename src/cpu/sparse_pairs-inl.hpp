// Rows of FP8 or bf16 as bf16 pairs, which hold both exactly and multiply at twice fp32's rate.
#if defined(ATTNKIT_CPU_SPARSE_PAIRS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNKIT_CPU_SPARSE_PAIRS_INL
#undef ATTNKIT_CPU_SPARSE_PAIRS_INL
#else
#define ATTNKIT_CPU_SPARSE_PAIRS_INL
#endif

#include "cpu/attention_rows-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace attnkit::cpu::HWY_NAMESPACE {

inline bool multiplies_pairs(Target target, DType queries, DType cache) {
  const auto fits = [](DType dtype) {
    return dtype == DType::kBF16 || dtype == DType::kF8E4M3 || dtype == DType::kU8;
  };
  return target == Target::kAvx512Bf16 && fits(queries) && fits(cache);
}

#if HWY_TARGET == HWY_AVX3
/// The values in a vector of pairs.
inline constexpr int kPairedLanes = 2 * kLanes;

HWY_INLINE __m512i codes_to_bf16(__m256i codes) {
  // Counted from one, NaN and the subnormals are the magnitudes below 9, and come from a table.
  HWY_ALIGN static constexpr std::array<std::uint16_t, kPairedLanes> kIrregular{
      0x7FC0, 0, 0x3B00, 0x3B80, 0x3BC0, 0x3C00, 0x3C20, 0x3C40, 0x3C60};
  constexpr short kRebias = ((127 - 7) << 7) - (1 << 4);
  const __m512i extended = _mm512_cvtepi8_epi16(codes);
  const __m512i counted =
      _mm512_and_si512(_mm512_add_epi16(extended, _mm512_set1_epi16(1)), _mm512_set1_epi16(0x7F));
  const __m512i normal =
      _mm512_add_epi16(_mm512_slli_epi16(counted, 4), _mm512_set1_epi16(kRebias));
  const __m512i magnitude =
      _mm512_mask_permutexvar_epi16(normal, _mm512_cmplt_epi16_mask(counted, _mm512_set1_epi16(9)),
                                    counted, _mm512_load_si512(kIrregular.data()));
  return _mm512_or_si512(magnitude, _mm512_and_si512(extended, _mm512_set1_epi16(INT16_MIN)));
}

/// Writes `count` values, and zeros up to a multiple of kPairedLanes.
HWY_INLINE void copy_as_bf16(const void* from, DType dtype, int count, Bf16* to) {
  const int whole = count - count % kPairedLanes;
  const __mmask32 tail = (1U << count % kPairedLanes) - 1;
  if (dtype == DType::kBF16) {
    const auto* values = static_cast<const Bf16*>(from);
    for (int i = 0; i < whole; i += kPairedLanes) {
      _mm512_storeu_si512(to + i, _mm512_loadu_si512(values + i));
    }
    if (tail != 0) _mm512_storeu_si512(to + whole, _mm512_maskz_loadu_epi16(tail, values + whole));
    return;
  }
  const auto* codes = static_cast<const F8*>(from);
  for (int i = 0; i < whole; i += kPairedLanes) {
    const __m256i some = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes + i));
    _mm512_storeu_si512(to + i, codes_to_bf16(some));
  }
  if (tail == 0) return;
  _mm512_storeu_si512(to + whole, codes_to_bf16(_mm256_maskz_loadu_epi8(tail, codes + whole)));
}

/// A matrix's row, whose entries are pairs.
HWY_INLINE Bf16* halves_of(float* row) { return reinterpret_cast<Bf16*>(row); }
#endif

}  // namespace attnkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
