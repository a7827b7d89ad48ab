/* A client with no file of its own. */
#include "unit/daemon_rig.h"

#include <stdlib.h>

static gguf *open_model(const daemon_rig *rig) {
    error err;
    remote *r =
        remote_open(&(remote_config){.endpoint = rig->endpoint, .timeout_ns = PATIENCE_NS, .is_quiet = true}, &err);
    CHECK_OK(r, err);
    gguf *model = remote_open_model(r, &err);
    CHECK_OK(model, err);
    remote_close(r);
    return model;
}

static bool reads_what_was_written(const gguf *model, const toy_experts *toy, uint64_t offset, uint64_t bytes,
                                   error *err) {
    const gguf_tensor *t = gguf_find_tensor(model, "blk.2.ffn_up_exps.weight");
    char *read = alloc_zeroed(bytes, err);
    bool ok = read && gguf_read(model, t->shard, t->offset + offset, bytes, read, err) &&
              (!memcmp(read, toy->tensors[2][EXPERT_UP].data + offset, bytes) || error_set(err, "the bytes differ"));
    free(read);
    return ok;
}

TEST(the_daemons_model_reads_like_the_file_and_can_be_joined) {
    daemon_rig rig = rig_start_with(toy_experts_create_split(1), 1, "-dio");
    gguf *model = open_model(&rig);
    CHECK_EQ(gguf_shard_count(model), TOY_LAYERS);
    CHECK(gguf_is_remote(model) && !gguf_is_remote(rig.toy.file));
    error err;
    uint64_t size = rig.toy.tensors[2][EXPERT_UP].size, seed = 1;
    CHECK_OK(reads_what_was_written(model, &rig.toy, 0, size, &err), err);
    for (int i = 0; i < 50; i++) {
        uint64_t offset = random_next(&seed) % size;
        CHECK_OK(reads_what_was_written(model, &rig.toy, offset, 1 + random_next(&seed) % (size - offset), &err), err);
    }
    CHECK(!reads_what_was_written(model, &rig.toy, size - 1, 2, &err));
    CHECK_CONTAINS(err.message, "outside every tensor");

    catalog *c = catalog_create(model, &err);
    CHECK_OK(c, err);
    remote *r = remote_open(&(remote_config){.endpoint = rig.endpoint, .timeout_ns = PATIENCE_NS}, &err);
    CHECK_OK(r, err);
    remote_set_catalog(r, c);
    CHECK_OK(remote_join(r, &err) && remote_ping(r, &err) && fetches_the_files_bytes(r, &rig.toy, 1, 3, &err), err);
    remote_interrupt(r);
    CHECK(!remote_ping(r, &err));
    remote_interrupt_model(model);
    CHECK(!reads_what_was_written(model, &rig.toy, 0, 1, &err));
    remote_close(r);
    catalog_destroy(c);
    gguf_close(model);
    rig_stop(&rig);
}

TEST(the_model_outlives_a_restart_on_other_files_but_never_reads_another) {
    daemon_rig rig = rig_start(1);
    gguf *model = open_model(&rig), *without_digest = open_model(&rig);
    error err;
    remote *r = rig_join(&rig, PATIENCE_NS);
    CHECK_OK(remote_learn_digest(r, &err), err);
    remote_set_model_digest(model, remote_marks(r).digest);
    remote_close(r);
    rig_kill(&rig);
    rig_restart(&rig, 1);
    CHECK_OK(reads_what_was_written(without_digest, &rig.toy, 5, 100, &err), err);

    rig_kill(&rig);
    toy_experts_destroy(&rig.toy);
    rig.toy = toy_experts_create_split(1);
    rig_restart(&rig, 1);
    CHECK_OK(reads_what_was_written(model, &rig.toy, 5, 100, &err), err);
    CHECK(!reads_what_was_written(without_digest, &rig.toy, 5, 100, &err));
    CHECK_CONTAINS(err.message, "may hold another model");
    gguf_close(without_digest);
    rig_kill(&rig);
    CHECK(!reads_what_was_written(model, &rig.toy, 5, 100, &err));
    CHECK_CONTAINS(err.message, rig.endpoint);

    toy_experts_destroy(&rig.toy);
    rig.toy = toy_experts_create(2);
    rig_restart(&rig, 1);
    CHECK(!reads_what_was_written(model, &rig.toy, 5, 100, &err));
    CHECK_CONTAINS(err.message, "another model");
    gguf_close(model);
    rig_stop(&rig);
}
