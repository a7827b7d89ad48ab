/* How a process knows that its files have not changed, and that another's hold the same weights. */
#include "catalog/digest.h"
#include "support/check.h"
#include "unit/toy_experts.h"

#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Past the kernel's tick, so that a file's times move with the next change. */
static void await_next_tick(void) {
    usleep(20000);
}

static toy_experts create_toy(bool is_split) {
    setenv("XDG_STATE_HOME", test_temporary_path("state"), 1);
    return is_split ? toy_experts_create_split(1) : toy_experts_create(1);
}

static const gguf_tensor *last_tensor(const gguf *file) {
    return gguf_find_tensor(file, "blk.2.ffn_down_exps.weight");
}

static void flip_bit(const char *path, uint64_t offset) {
    uint8_t byte = 0;
    int fd = open(path, O_RDWR);
    CHECK_EQ(pread(fd, &byte, 1, (off_t)offset), 1);
    byte ^= 1;
    CHECK_EQ(pwrite(fd, &byte, 1, (off_t)offset), 1);
    close(fd);
}

/* ---- Changes. */

static uint64_t stamp_of(const catalog *c) {
    uint64_t stamp = 0;
    error err;
    CHECK_OK(catalog_stamp(c, &stamp, &err), err);
    return stamp;
}

typedef void deed(const char *path, uint64_t offset);

static void cut_short(const char *path, uint64_t offset) {
    CHECK_EQ(truncate(path, (off_t)offset), 0);
}

static void flip_through_mapping(const char *path, uint64_t offset) {
    int fd = open(path, O_RDWR);
    uint8_t *mapped = mmap(NULL, offset + 1, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(mapped != MAP_FAILED);
    mapped[offset] ^= 1;
    munmap(mapped, offset + 1);
    close(fd);
}

static void check_change_is_found(bool is_split, deed *change, bool puts_times_back, bool is_watched) {
    toy_experts toy = create_toy(is_split);
    const gguf_tensor *t = last_tensor(toy.file);
    const char *path = gguf_shard_path(toy.file, t->shard);
    struct stat before;
    CHECK_EQ(stat(path, &before), 0);
    if (is_watched) stamp_of(toy.catalog);
    await_next_tick();
    change(path, t->offset + 100);
    if (puts_times_back) CHECK_EQ(utimensat(AT_FDCWD, path, (struct timespec[]){before.st_atim, before.st_mtim}, 0), 0);

    uint8_t bytes[PAGE_BYTES];
    error err, by_rows, by_stamp;
    CHECK(!gguf_read(toy.file, t->shard, t->offset, sizeof bytes, bytes, &err));
    CHECK_CONTAINS(err.message, path);
    CHECK_CONTAINS(err.message, "has changed");
    CHECK(!gguf_read_rows(toy.file, t, &(uint64_t){0}, 1, bytes, &by_rows));
    CHECK(!catalog_stamp(toy.catalog, &(uint64_t){0}, &by_stamp));
    CHECK_TEXT_EQ(by_rows.message, err.message);
    CHECK_TEXT_EQ(by_stamp.message, err.message);
    toy_experts_destroy(&toy);
}

TEST(every_read_fails_after_a_write_to_any_shard_even_with_the_times_put_back) {
    deed *const changes[] = {flip_bit, cut_short, flip_through_mapping};
    for (size_t i = 0; i < 8 * COUNT_OF(changes); i++) {
        test_context("case %zu", i);
        check_change_is_found(i & 1, changes[i / 8], i & 2, i & 4);
    }
}

TEST(the_header_outlasts_its_file) {
    toy_experts toy = create_toy(false);
    cut_short(toy.path, 0);
    slice architecture;
    CHECK(gguf_string(gguf_find_key(toy.file, "general.architecture"), &architecture));
    CHECK(slice_is(architecture, "toy") && last_tensor(toy.file));
    toy_experts_destroy(&toy);
}

static void check_reads_its_bytes(const gguf *file, const toy_experts *toy) {
    const gguf_tensor *t = last_tensor(file);
    uint8_t bytes[PAGE_BYTES];
    error err;
    CHECK_OK(gguf_read(file, t->shard, t->offset, sizeof bytes, bytes, &err), err);
    CHECK_BYTES_EQ(bytes, toy->tensors[2][EXPERT_DOWN].data, sizeof bytes);
}

TEST(files_that_are_renamed_over_or_given_another_mode_read_on_and_can_be_reopened) {
    toy_experts toy = create_toy(true);
    uint64_t first_stamp = stamp_of(toy.catalog);
    await_next_tick();
    int fds[TOY_LAYERS];
    for (uint32_t shard = 0; shard < TOY_LAYERS; shard++) {
        const char *path = gguf_shard_path(toy.file, shard), *other = test_temporary_path("other");
        fds[shard] = gguf_shard_fd(toy.file, shard);
        CHECK_EQ(close(creat(other, 0600)), 0);
        CHECK_EQ(chmod(path, 0400), 0);
        CHECK_EQ(rename(other, path), 0);
    }
    check_reads_its_bytes(toy.file, &toy);

    error err;
    gguf *again = gguf_reopen(gguf_shard_path(toy.file, 0), fds, TOY_LAYERS, &err);
    catalog *c = again ? catalog_create(again, &err) : NULL;
    CHECK_OK(c, err);
    check_reads_its_bytes(again, &toy);
    CHECK(stamp_of(c) == stamp_of(toy.catalog) && stamp_of(c) != first_stamp);
    CHECK(catalog_file_identity(c) == catalog_file_identity(toy.catalog));
    CHECK(!gguf_reopen(gguf_shard_path(toy.file, 0), fds, TOY_LAYERS - 1, &err));
    CHECK_CONTAINS(err.message, "no descriptor was given");
    catalog_destroy(c);
    gguf_close(again);
    toy_experts_destroy(&toy);
}

/* ---- Digests. Each is saved under the fingerprint that it is given, so a new one makes it read. */

static uint64_t take_digest(const catalog *c, uint64_t fingerprint, const uint32_t *counts, uint64_t sum,
                            uint64_t *read_bytes) {
    error err;
    digester *d = digester_create(c, fingerprint, counts, &err);
    CHECK_OK(d, err);
    *read_bytes = digester_left_bytes(d);
    while (!digester_result(d)) CHECK_OK(digester_advance(d, sum, &err), err);
    uint64_t digest = digester_result(d);
    digester_destroy(d);
    return digest;
}

static uint64_t digest_of_file(const char *path, uint64_t fingerprint, uint64_t *read_bytes) {
    error err;
    gguf *file = gguf_open(path, &err);
    catalog *c = file ? catalog_create(file, &err) : NULL;
    CHECK_OK(c, err);
    uint64_t digest = take_digest(c, fingerprint, NULL, 0, read_bytes);
    catalog_destroy(c);
    gguf_close(file);
    return digest;
}

static uint64_t hash_first_experts(const toy_experts *toy, const uint32_t *counts, uint64_t *hashed_bytes) {
    uint8_t *laid_out = malloc(toy->catalog->largest_expert_bytes);
    uint64_t sum = 0;
    for (uint32_t layer = 1; layer < TOY_LAYERS; layer++) {
        for (uint32_t expert = 0; expert < counts[layer]; expert++) {
            for (uint32_t part = 0; part < EXPERT_PARTS; part++) {
                slice matrix = toy_matrix(toy, layer, expert, part);
                memcpy(laid_out + toy->catalog->layers[layer].layout.offsets[part], matrix.data, matrix.size);
                *hashed_bytes += matrix.size;
            }
            sum += digest_of_expert(toy->catalog, layer, expert, laid_out);
        }
    }
    free(laid_out);
    return sum;
}

TEST(the_digest_is_the_same_however_the_model_is_split_or_loaded_and_no_expert_is_read_twice) {
    toy_experts whole = create_toy(false), split = create_toy(true);
    uint64_t all_bytes, expected = take_digest(whole.catalog, 0, NULL, 0, &all_bytes);
    for (uint64_t seed = 1; seed <= 20; seed++) {
        test_context("seed %" PRIu64, seed);
        uint64_t state = seed, hashed_bytes = 0, read_bytes;
        uint32_t counts[MOST_LAYERS] = {0};
        for (uint32_t layer = 1; layer < TOY_LAYERS; layer++) counts[layer] = random_next(&state) % (TOY_EXPERTS + 1);
        uint64_t sum = hash_first_experts(&split, counts, &hashed_bytes);
        CHECK(take_digest(split.catalog, seed, counts, sum, &read_bytes) == expected);
        CHECK_EQ(hashed_bytes + read_bytes, all_bytes);
    }
    toy_experts_destroy(&whole);
    toy_experts_destroy(&split);
}

TEST(any_one_bit_changes_the_digest) {
    toy_experts toy = create_toy(false);
    size_t count;
    const gguf_tensor *tensors = gguf_tensors(toy.file, &count);
    uint64_t read_bytes, sound = digest_of_file(toy.path, 0, &read_bytes);
    for (uint64_t seed = 1; seed <= 4 * count; seed++) {
        test_context("seed %" PRIu64, seed);
        const gguf_tensor *t = &tensors[seed % count];
        uint64_t state = seed, offset = t->offset + (seed <= count ? t->bytes - 1 : random_next(&state) % t->bytes);
        flip_bit(toy.path, offset);
        CHECK(digest_of_file(toy.path, seed, &read_bytes) != sound);
        flip_bit(toy.path, offset);
    }
    CHECK(digest_of_file(toy.path, 1000, &read_bytes) == sound);
    toy_experts_destroy(&toy);
}

TEST(two_experts_that_change_places_change_the_digest) {
    toy_experts toy = create_toy(false);
    uint64_t read_bytes, sound = digest_of_file(toy.path, 0, &read_bytes);
    int fd = open(toy.path, O_WRONLY);
    for (uint32_t i = 0; i < 2 * EXPERT_PARTS; i++) {
        slice other = toy_matrix(&toy, 1, 1 - i % 2, i / 2);
        CHECK_EQ(pwrite(fd, other.data, other.size, (off_t)catalog_extent(toy.catalog, 1, i % 2, i / 2).offset),
                 other.size);
    }
    close(fd);
    CHECK(digest_of_file(toy.path, 1, &read_bytes) != sound);
    toy_experts_destroy(&toy);
}

TEST(a_saved_digest_spares_the_reading_until_it_is_damaged_or_the_file_changes) {
    toy_experts toy = create_toy(false);
    uint64_t all_bytes, read_bytes, sound = digest_of_file(toy.path, 0xabc, &all_bytes);
    CHECK(digest_of_file(toy.path, 0xabc, &read_bytes) == sound);
    CHECK(all_bytes > 0 && read_bytes == 0);

    glob_t saved;
    CHECK_EQ(glob(test_temporary_path("state/expertd/digests/*abc-*"), 0, NULL, &saved), 0);
    for (uint64_t size = 0; size < strlen("expertd-digest-1:0123456789abcdef\n"); size += 11) {
        cut_short(saved.gl_pathv[0], size);
        CHECK(digest_of_file(toy.path, 0xabc, &read_bytes) == sound);
        CHECK_EQ(read_bytes, all_bytes);
    }
    globfree(&saved);

    await_next_tick();
    flip_bit(toy.path, last_tensor(toy.file)->offset);
    CHECK(digest_of_file(toy.path, 0xabc, &read_bytes) != sound);
    toy_experts_destroy(&toy);
}
