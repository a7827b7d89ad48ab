/* Private to this module. */
#pragma once

#include "gguf/header.h"

typedef struct {
    char *path;
    int fd;
    region header_copy; /* from malloc; `head` points into it */
    header head;
    gguf_file_facts opened;
} shard_file;

typedef struct write_watch write_watch;

struct gguf {
    shard_file shards[MOST_SHARDS]; /* the first holds the model's keys */
    uint32_t shard_count;
    bool has_attachment; /* the last shard is a file of its own */
    gguf_tensor *tensors;
    size_t tensor_count;
    gguf_source *source; /* NULL for local files */
    write_watch *watch;  /* NULL for a remote model */
};

/* header.c. Reads and parses a local shard's header, into `header_copy` and `head`. An error names the file. */
bool header_read(shard_file *s, error *err);

/* changes.c. read_file_facts sets errno on a failure. */
bool read_file_facts(int fd, gguf_file_facts *facts);
bool has_same_times(gguf_file_facts a, gguf_file_facts b);
bool refuse_changed(const shard_file *s, error *err);
write_watch *watch_create(error *err);
void watch_destroy(write_watch *w);

/* read.c. As gguf_read of a local file, without the check for a change. */
bool read_shard(const shard_file *s, uint64_t offset, uint64_t bytes, void *to, error *err);
