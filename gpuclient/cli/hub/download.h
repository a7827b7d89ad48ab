/* One file from the Hub to the disk. It grows as NAME.part, and gets its name once it is whole and checked. */
#pragma once

#include "cli/hub/http.h"

typedef struct {
    const char *source; /* under the endpoint */
    const char *name;
    uint64_t bytes;     /* 0 when the Hub does not say */
    const char *sha256; /* in hexadecimal; or NULL */
} hub_file;

typedef enum {
    DOWNLOAD_DONE,
    DOWNLOAD_NOT_SERVED, /* the Hub lists the file, and its store will not send it over plain HTTP */
    DOWNLOAD_FAILED
} download_outcome;

/* What a download into the open `folder` has yet to write, as far as that is known. */
uint64_t download_missing_bytes(int folder, const hub_file *file);
/* Does nothing if the file is there. It gives up after `patience_seconds` of pauses with no progress. What has arrived
 * is kept unless it is proved wrong. The caller keeps other processes out of the folder. */
download_outcome download_file(http *h, int folder, const hub_file *file, uint64_t patience_seconds, error *err);
