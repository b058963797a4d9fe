// A base class for models and contexts. At exit it frees those that no finalizer did, such as those
// that a daemon thread holds, because the Metal back end aborts if any of its buffers is left.
#pragma once

namespace pyllama {

class FreedAtExit {
public:
    FreedAtExit();
    FreedAtExit(const FreedAtExit &) = delete;
    virtual ~FreedAtExit();

    static void free_all();  // the newest first, so that a model outlives its contexts
};

}  // namespace pyllama
