"""Usage: wallet.py SELLER COMMAND PORT FOLDER. Runs what the shop tells a wallet's holder to."""

import json
import os
import subprocess
import sys
from pathlib import Path

from chromium import new_page
from shopper import Shopper

seller, command, port, folder = sys.argv[1:]

with new_page() as page:
    buyer = Shopper(page, Path(folder))
    page.goto(seller)
    buyer.go("Get a key")
    buyer.press("Pay by wallet")
    key = buyer.save_key("Continue")
    buyer.see("start the paying proxy")
    pay, top_up = page.locator("pre").all_inner_texts()
    pay = f"exec {pay.replace('ce-gateway', command, 1)} --listen 127.0.0.1:{port} --state-dir pay"
    env = {"PATH": os.environ["PATH"], "CE_WALLET_PASSWORD": "", "API_KEY": key}
    with subprocess.Popen(["sh", "-c", pay], cwd=folder, env=env, stdout=subprocess.PIPE) as proxy:
        try:
            proxy.stdout.readline()
            subprocess.check_output(["sh", "-c", top_up.replace(":8940", f":{port}")], env=env)
        finally:
            proxy.terminate()
            proxy.communicate()
    buyer.see("Your balance is $5.00")
    buyer.go("Balance")
    print(json.dumps({"key": key, "faults": buyer.faults}))
