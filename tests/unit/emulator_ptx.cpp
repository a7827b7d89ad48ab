/* The PTX mode, on small kernels whose results and counts follow from the PTX ISA and the programming guide. */
#include "emulator/ptx/machine.h"
#include "unit/dying.h"

#include <array>

namespace {

constexpr uint32_t WORDS = 1024, SHARED_BYTES = 4096;

struct outcome {
    std::array<uint32_t, WORDS> words;
    uint64_t instructions;
    ptx::traffic totals;
    ptx::launch_record record;
};

/* %rd1 points to WORDS zeros, %rd2 to the thread's own of them, and %r1 is its index. It stores %r2 there. */
outcome run(const std::string &body, uint32_t threads = 32, bool is_early = false, uint32_t blocks = 1) {
    std::string text = ".target sm_90\n.extern .shared .align 16 .b8 block[];\n.entry k(.param .u64 out)\n{\n"
                       ".reg .pred %p<4>; .reg .b16 %rs<4>; .reg .b32 %r<9>; .reg .b64 %rd<9>;\n"
                       "ld.param.u64 %rd1, [out]; mov.u32 %r1, %tid.x; mad.wide.u32 %rd2, %r1, 4, %rd1;\n" +
                       body + "st.global.u32 [%rd2], %r2; ret;\n}\n";
    ptx::parsed_module m = ptx::parse_module(text);
    ptx::kernel k = ptx::decode_kernel("k", m, m.entries["k"]);
    int count;
    void *memory;
    outcome o = {};
    CHECK(!cudaGetDeviceCount(&count) && !cudaSetDevice(0) && !cudaHostAlloc(&memory, sizeof o.words, 0));
    memset(memory, 0, sizeof o.words);
    cudaLaunchConfig_t config = {blocks, threads, SHARED_BYTES, nullptr, nullptr, is_early};
    o.instructions = ptx::run_kernel(k, config, reinterpret_cast<const uint8_t *>(&memory), true, &o.record);
    o.totals = k.totals;
    memcpy(o.words.data(), memory, sizeof o.words);
    cudaFreeHost(memory);
    return o;
}

std::string refusal_of(const std::string &body) {
    try {
        run(body);
    } catch (const ptx::refusal &r) {
        return r.what();
    }
    return "";
}

/* Each lane loads from shared memory, `stride` bytes after its neighbour. */
uint64_t conflicts_of(const std::string &load, int stride) {
    return run("mov.u32 %r3, block; mad.lo.s32 %r3, %r1, " + std::to_string(stride) + ", %r3;" + load + ", [%r3];")
        .totals.bank_conflicts;
}

} // namespace

TEST(arithmetic_has_the_isas_results_at_its_edges) {
    static const struct {
        const char *body;
        uint32_t expected;
    } cases[] = {
        {"shl.b32 %r2, 1, 32;", 0},
        {"shr.s32 %r2, -8, 40;", 0xffffffff},
        {"shr.u32 %r2, -8, 40;", 0},
        {"mul.hi.u32 %r2, -1, -1;", 0xfffffffe},
        {"mul.wide.s32 %rd3, -2, 3; mov.b64 {%r3, %r2}, %rd3;", 0xffffffff},
        {"add.s16 %rs1, 65535, 2; cvt.u32.u16 %r2, %rs1;", 1},
        {"bfe.u32 %r2, 0xabcd1234, 28, 8;", 0xa},
        {"bfe.s32 %r2, 0x10, 4, 1;", 0xffffffff},
        {"bfe.s32 %r2, 0xabcd1234, 8, 8;", 0x12},
        {"bfe.s32 %r2, 0xabcd1234, 28, 8;", 0xfffffffa},
        {"bfe.s32 %r2, 0x80000000, 40, 4;", 0xffffffff},
        {"bfe.s32 %r2, -1, 4, 0;", 0},
        {"bfi.b32 %r2, 0xff, 0x11111111, 4, 4;", 0x111111f1},
        {"prmt.b32 %r2, 0x33221100, 0xf7665544, 0xf740;", 0xfff74400},
        {"shf.r.wrap.b32 %r2, 0x11223344, 0x55667788, 40;", 0x88112233},
        {"shf.l.wrap.b32 %r2, 0x11223344, 0x55667788, 0;", 0x55667788},
        {"dp4a.s32.s32 %r2, 0x80ff0102, 0x80020304, 5;", 16384 - 2 + 3 + 8 + 5},
        {"fma.rm.f32 %r2, 0f3F800000, 0f3F800000, 0f80000001;", 0x3f7fffff},
        {"add.rz.f32 %r2, 0f3F800000, 0f33C00000;", 0x3f800000},
        {"add.rn.f32 %r2, 0f3F800000, 0f33C00000;", 0x3f800001},
        {"sub.rn.f32 %r2, 0f7F800000, 0f7F800000;", 0x7fffffff},
        {"max.f32 %r2, 0f7FC00000, 0fBF800000;", 0xbf800000},
        {"max.f32 %r2, 0f80000000, 0f00000000;", 0},
        {"min.f32 %r2, 0f00000000, 0f80000000;", 0x80000000},
        {"cvt.rni.s32.f32 %r2, 0f40200000;", 2},
        {"cvt.rni.s32.f32 %r2, 0f7F800000;", 0x7fffffff},
        {"cvt.rni.s32.f32 %r2, 0f7FC00000;", 0},
        {"cvt.sat.f32.f32 %r2, 0f7FC00000;", 0},
        {"cvt.rn.f16x2.f32 %r2, 0f3F800000, 0fC0000000;", 0x3c00c000},
        {"ex2.approx.ftz.f32 %r2, 0fC3020000;", 0},
        {"ex2.approx.f32 %r2, 0f40400000;", 0x41000000},
        {"setp.ltu.f32 %p1, 0f7FC00000, 0f00000000; selp.b32 %r2, 7, 9, %p1;", 7},
        {"st.global.u8 [%rd2], 0x80; ld.global.s8 %r2, [%rd2];", 0xffffff80},
    };
    for (const auto &c : cases) {
        test_context("%s", c.body);
        CHECK_EQ(run(c.body).words[5], c.expected);
    }
}

TEST(lanes_that_part_in_a_loop_meet_again_at_a_shuffle) {
    outcome o = run("mov.u32 %r2, 0; mov.u32 %r3, 0; AGAIN: add.s32 %r2, %r2, %r3; add.s32 %r3, %r3, 1;"
                    "setp.le.u32 %p1, %r3, %r1; @%p1 bra AGAIN; shfl.sync.bfly.b32 %r2|%p2, %r2, 1, 31, -1;",
                    64);
    for (uint32_t thread = 0; thread < 64; thread++) CHECK_EQ(2 * o.words[thread], (thread ^ 1) * ((thread ^ 1) + 1));
    CHECK_EQ(o.instructions, 2 * 8 + 4 * (32 + 64));
}

TEST(a_copy_lands_only_at_the_wait) {
    std::string start = "st.global.u32 [%rd1], 7; mov.u32 %r3, block; cp.async.cg.shared.global [%r3], [%rd1], 16;";
    CHECK_EQ(run(start + "ld.shared.u32 %r2, [block];", 1).words[0], 0xffffffff);
    CHECK_EQ(run(start + "cp.async.wait_all; ld.shared.u32 %r2, [block];", 1).words[0], 7);
}

TEST(one_access_may_reach_shared_and_global_memory) {
    outcome o = run("st.global.u32 [%rd2], 5; st.shared.u32 [block], 9; cvta.shared.u64 %rd3, block;"
                    "setp.lt.u32 %p1, %r1, 7; selp.b64 %rd3, %rd3, %rd2, %p1; ld.u32 %r2, [%rd3];");
    for (uint32_t lane = 0; lane < 32; lane++) CHECK_EQ(o.words[lane], lane < 7 ? 9 : 5);
}

TEST(only_the_addresses_of_active_lanes_are_checked) {
    std::string third_is_stray = "setp.eq.u32 %p1, %r1, 2; mov.u32 %r2, 4; st.shared.u32 [block], 9;"
                                 "mov.u32 %r3, block; add.s32 %r4, %r3, -4; selp.b32 %r3, %r4, %r3, %p1;"
                                 "add.s64 %rd3, %rd1, 4096; selp.b64 %rd3, %rd3, %rd1, %p1;";
    outcome o = run(third_is_stray + "@!%p1 ld.global.u32 %r4, [%rd3]; @!%p1 ld.shared.u32 %r2, [%r3];");
    CHECK(o.words[1] == 9 && o.words[2] == 4 && o.words[3] == 9);
    check_dies("out of bounds", [&] { run(third_is_stray + "ld.shared.u32 %r2, [%r3];"); });
    check_dies("neither device memory nor pinned", [&] { run(third_is_stray + "ld.global.u32 %r2, [%rd3];"); });
}

TEST(a_missing_barrier_shows) {
    std::string store = "mov.u32 %r3, block; mad.lo.s32 %r4, %r1, 4, %r3; st.shared.u32 [%r4], %r1;";
    std::string load = "xor.b32 %r4, %r1, 32; mad.lo.s32 %r4, %r4, 4, %r3; ld.shared.u32 %r2, [%r4];";
    outcome with = run(store + "bar.sync 0;" + load, 64), without = run(store + load, 64);
    CHECK(with.words[0] == 32 && with.words[32] == 0);
    CHECK(without.words[0] == 0xffffffff || without.words[32] == 0xffffffff);
}

TEST(blocks_that_race_and_stale_loads_are_faults) {
    std::string own_words = "mov.u32 %r3, %ctaid.x; mad.wide.u32 %rd2, %r3, 128, %rd2; mov.u32 %r2, 5;";
    CHECK_EQ(run(own_words + "st.global.u32 [%rd2], 2; ld.global.u32 %r2, [%rd2];", 32, false, 2).words[63], 2);
    check_dies("two blocks race", [] { run("", 32, false, 2); });
    check_dies("two blocks race", [] {
        run("mov.u32 %r3, %ctaid.x; xor.b32 %r4, %r3, 1; mad.wide.u32 %rd3, %r4, 128, %rd2;"
            "ld.global.u8 %r2, [%rd3+3]; mad.wide.u32 %rd2, %r3, 128, %rd2;",
            32, false, 2);
    });
    CHECK_EQ(run("ld.global.nc.u32 %r2, [%rd2]; add.s32 %r2, %r2, 1;").words[0], 1);
    check_dies("read-only load", [] { run("st.global.u32 [%rd2], 2; bar.sync 0; ld.global.nc.u32 %r2, [%rd2];"); });
}

/* Each of two blocks stores 5 + its number, and takes a ticket. %p1 is then set in the last, and %rd3 + 256 points to
 * the other's word. */
static outcome run_with_tickets(const std::string &release, const std::string &afterwards) {
    return run("mov.u32 %r3, %ctaid.x; mad.wide.u32 %rd2, %r3, 4, %rd1; add.s32 %r2, %r3, 5;"
               "xor.b32 %r4, %r3, 1; mad.wide.u32 %rd3, %r4, 4, %rd1; st.global.u32 [%rd2+256], %r2;" +
                   release + "atom.global.add.u32 %r4, [%rd1+512], 1; setp.eq.u32 %p1, %r4, 1;" + afterwards,
               1, false, 2);
}

TEST(a_ticket_orders_blocks_only_between_its_fences) {
    const std::string barrier = "bar.sync 0;", fence = "fence.acq_rel.gpu;", release = barrier + fence;
    const std::string read_other = "@%p1 ld.global.u32 %r2, [%rd3+256];";
    outcome o = run_with_tickets(release, fence + read_other);
    CHECK(o.words[0] == o.words[1] && o.words[128] == 2);
    check_dies("two blocks race", [&] { run_with_tickets(barrier, fence + read_other); });
    check_dies("two blocks race", [&] { run_with_tickets(fence + barrier, fence + read_other); });
    check_dies("two blocks race", [&] { run_with_tickets(release, barrier + read_other); });
    check_dies("read-only load", [&] { run_with_tickets(release, fence + "@%p1 ld.global.nc.u32 %r2, [%rd3+256];"); });
}

TEST(the_last_block_may_overwrite_only_what_was_read_before_the_ticket) {
    const std::string release = "bar.sync 0; membar.gl;", read = "ld.global.u32 %r5, [%rd1+1024];";
    const std::string overwrite = "membar.gl; @%p1 st.global.u32 [%rd1+1024], 9;";
    CHECK_EQ(run_with_tickets(read + release, overwrite).words[256], 9);
    check_dies("two blocks race", [&] { run_with_tickets(release, read + overwrite); });
}

TEST(a_ticket_reaches_other_warps_only_through_a_barrier) {
    auto run_two_warps = [](const std::string &barrier) {
        return run("mov.u32 %r3, %ctaid.x; mad.wide.u32 %rd2, %r3, 256, %rd2; setp.eq.u32 %p1, %r1, 0;"
                   "setp.eq.u32 %p2, %r1, 32; bar.sync 0;" +
                       barrier + "bar.sync 0; @%p1 membar.gl; @%p1 atom.global.add.u32 %r4, [%rd1+2048], 1;",
                   64, false, 2);
    };
    const std::string acquire = "@%p1 atom.global.add.u32 %r4, [%rd1+2048], 0; @%p1 membar.gl;";
    const std::string count =
        "ld.global.u32 %r5, [%rd1+1024]; add.s32 %r5, %r5, 1; @%p2 st.global.u32 [%rd1+1024], %r5;";
    CHECK_EQ(run_two_warps(acquire + "bar.sync 0;" + count).words[256], 2);
    check_dies("two blocks race", [&] { run_two_warps(acquire + count); });
}

TEST(sectors_are_counted) {
    CHECK_EQ(run("").totals.stored_sectors, 4);
    CHECK_EQ(run("ld.global.u32 %r2, [%rd1];").totals.loaded_sectors, 1);
    CHECK_EQ(run("ld.global.u32 %r2, [%rd2+4];").totals.loaded_sectors, 5);
    CHECK_EQ(run("mad.wide.u32 %rd3, %r1, 64, %rd1; ld.global.u32 %r2, [%rd3];").totals.loaded_sectors, 32);
}

TEST(bytes_are_counted_for_active_lanes) {
    outcome o = run("setp.lt.u32 %p1, %r1, 5; @%p1 ld.global.v2.u32 {%r2, %r3}, [%rd1];");
    CHECK_EQ(o.record.memory.size(), 1);
    CHECK_EQ(o.record.memory.begin()->second.loaded, 5 * 8);
    CHECK_EQ(o.record.memory.begin()->second.stored, 32 * 4);
    CHECK_EQ(o.record.memory.begin()->second.narrow, 5 * 8);
}

TEST(a_trip_is_a_load_that_must_wait_for_an_earlier_one) {
    const std::string add = "ld.global.u32 %r3, [%rd2]; add.s32 %r2, %r2, %r3;";
    const std::string follow = "ld.global.u32 %r2, [%rd2]; mad.wide.u32 %rd2, %r2, 4, %rd2;";
    auto five_times = [](const std::string &body) {
        return "mov.u32 %r4, 0; AGAIN: " + body + "add.s32 %r4, %r4, 1; setp.lt.u32 %p1, %r4, 5; @%p1 bra AGAIN;";
    };
    CHECK_EQ(run("").record.most_trips, 0);
    CHECK_EQ(run(add + add + add).record.most_trips, 1);
    CHECK_EQ(run(follow + follow + follow).record.most_trips, 3);
    CHECK_EQ(run(five_times(add + add)).record.most_trips, 5);
    CHECK_EQ(run(five_times("ld.global.u32 %r3, [%rd2]; mov.u32 %r2, %r3;")).record.most_trips, 1);

    const std::string copy = "mov.u32 %r3, block; cp.async.cg.shared.global [%r3], [%rd1], 16;";
    CHECK_EQ(run(five_times(copy) + "cp.async.wait_all;", 1).record.most_trips, 1);
    CHECK_EQ(run(five_times(copy + "cp.async.wait_all;"), 1).record.most_trips, 5);

    /* One warp loads before the barrier, and the other after it. */
    const std::string in_turn = "setp.lt.u32 %p1, %r1, 32; @%p1 ld.global.u32 %r3, [%rd2]; add.s32 %r3, %r3, 1;"
                                "bar.sync 0; @!%p1 ld.global.u32 %r2, [%rd2];";
    CHECK_EQ(run(in_turn, 64).record.most_trips, 2);
    CHECK_EQ(run("mov.u32 %r3, %ctaid.x; mad.wide.u32 %rd2, %r3, 128, %rd2;" + add, 32, false, 3).record.most_trips, 1);
}

TEST(bank_conflicts_are_counted) {
    const char *word = "ld.shared.u32 %r2", *quad = "ld.shared.v4.u32 {%r2, %r4, %r5, %r6}";
    const char *matrices = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r2, %r4, %r5, %r6}";
    CHECK_EQ(conflicts_of(word, 0) + conflicts_of(word, 4) + conflicts_of(word, 12) + conflicts_of(quad, 16), 0);
    CHECK_EQ(conflicts_of(word, 8), 1);
    CHECK_EQ(conflicts_of(word, 128), 31);
    CHECK_EQ(conflicts_of(quad, 32), 4);
    CHECK_EQ(conflicts_of(matrices, 128), 4 * 7);
    CHECK_EQ(conflicts_of(matrices, 80), 0);
}

TEST(what_is_not_understood_is_refused_by_name) {
    CHECK_CONTAINS(refusal_of("tanh.approx.f32 %r2, %r1;").c_str(), "unknown: tanh.approx.f32 %r2, %r1");
    CHECK_CONTAINS(refusal_of("ld.global.lu.u32 %r2, [%rd1];").c_str(), "unknown: ld.global.lu.u32");
    CHECK_CONTAINS(refusal_of("mov.u32 %r2, %smid;").c_str(), "%smid is unknown");
    CHECK_CONTAINS(refusal_of("add.s32 %r2, %rd1, 1;").c_str(), "%rd1 is not a register of the right width");
    CHECK_CONTAINS(refusal_of("add.s32 %r2, 1;").c_str(), "the operands");
    CHECK_CONTAINS(refusal_of("bar.sync 1;").c_str(), "unknown: bar.sync 1");
}

TEST(what_a_card_would_punish_is_a_fault) {
    check_dies("misaligned", [] { run("ld.global.v2.u32 {%r2, %r3}, [%rd2];"); });
    check_dies("neither device memory nor pinned", [] { run("ld.global.u32 %r2, [%rd1+4096];"); });
    check_dies("out of bounds", [] { run("ld.shared.u32 %r2, [block+4096];"); });
    check_dies("out of bounds", [] { run("ld.param.u64 %rd3, [out+8];"); });
    check_dies("outside its team", [] { run("shfl.sync.bfly.b32 %r2|%p1, %r1, 16, 31, 65535;", 16); });
    check_dies("never come",
               [] { run("setp.eq.s32 %p1, %r1, 3; @%p1 bra PAST; bar.sync 0; PAST: bar.warp.sync -1;"); });
    check_dies("before it waits", [] { run("", 32, true); });
    check_dies("without waiting", [] { run("ret;", 32, true); });
    CHECK_EQ(run("griddepcontrol.wait; mov.u32 %r2, 3;", 32, true).words[0], 3);
}
