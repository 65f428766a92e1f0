typedef int npy;
