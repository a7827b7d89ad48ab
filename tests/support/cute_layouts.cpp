/* Compares the PTX mode's layouts with NVIDIA's CuTe, element by element. Prints how many agree, or the first that
 * does not. */
#include "emulator/ptx/layouts.h"

#include <cute/tensor.hpp>
#include <stdio.h>
#include <stdlib.h>

namespace {

int agreed;

template <typename Theirs> void compare(const char *name, ptx::layout ours) {
    bool is_same = cute::size<0>(Theirs()) == ours.lane.size() && cute::size<1>(Theirs()) == ours.value.size();
    for (uint32_t lane = 0; lane < ours.lane.size(); lane++) {
        for (uint32_t value = 0; value < ours.value.size(); value++, agreed++) {
            if (is_same && static_cast<uint32_t>(Theirs()(lane, value)) == ours(lane, value)) continue;
            printf("%s differs in value %u of lane %u\n", name, value, lane);
            exit(1);
        }
    }
}

template <typename Operation> void compare_product(const char *name, ptx::product_shape ours) {
    using traits = cute::MMA_Traits<Operation>;
    compare<typename traits::ALayout>(name, ours.a);
    compare<typename traits::BLayout>(name, ours.b);
    compare<typename traits::CLayout>(name, ours.sums);
}

template <typename Operation> void compare_load(const char *name, ptx::layout ours) {
    compare<typename cute::Copy_Traits<Operation>::SrcLayout>(name, ptx::MATRIX_ROWS);
    compare<typename cute::Copy_Traits<Operation>::DstLayout>(name, ours);
}

} // namespace

int main() {
    compare_product<cute::SM75_16x8x8_F32F16F16F32_TN>("m16n8k8 of halves", ptx::HALVES_16X8X8);
    compare_product<cute::SM80_16x8x16_F32F16F16F32_TN>("m16n8k16 of halves", ptx::HALVES_16X8X16);
    compare_product<cute::SM75_8x8x16_S32S8S8S32_TN>("m8n8k16 of bytes", ptx::BYTES_8X8X16);
    compare_product<cute::SM80_16x8x16_S32S8S8S32_TN>("m16n8k16 of bytes", ptx::BYTES_16X8X16);
    compare_product<cute::SM80_16x8x32_S32S8S8S32_TN>("m16n8k32 of bytes", ptx::BYTES_16X8X32);
    compare_product<cute::SM80_16x8x32_S32U8S8S32_TN>("the same with an unsigned A", ptx::BYTES_16X8X32);
    compare_load<cute::SM75_U32x4_LDSM_N>("ldmatrix", ptx::LOADED_MATRICES);
    compare_load<cute::SM75_U16x8_LDSM_T>("ldmatrix.trans", ptx::TRANSPOSED_MATRICES);
    printf("%d\n", agreed);
}
